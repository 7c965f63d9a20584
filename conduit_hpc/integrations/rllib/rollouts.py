"""PPO: each chunk of an episode is a row of a keyed table, and a batch is made by index arithmetic."""

import secrets
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.connectors.learner import GeneralAdvantageEstimation
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch

from conduit_hpc.integrations.rllib.common import Steps, plane_of, recorded
from conduit_hpc.integrations.rllib.minibatches import Minibatches

TABLE = "rollouts"


@dataclass
class Ticket(Steps):
    """Steps `start` to `stop` of a chunk. RLlib cuts tickets to give the learners equal shares."""

    row: int
    form: Any  # a step's, with the name of each value's column
    start: int
    stop: int
    terminated: bool
    truncated: bool  # or cut, as a chunk that ends no episode is

    def __len__(self) -> int:
        return self.stop - self.start

    def slice(self, steps: Any, len_lookback_buffer: int | None = None) -> "Ticket":
        start, stop, _ = steps.indices(len(self))
        ends: Any = {} if stop == len(self) else {"terminated": False, "truncated": True}
        return replace(self, start=self.start + start, stop=self.start + stop, **ends)

    __getitem__ = slice


def tables(config: Any) -> dict[str, Any]:
    return {"keyed": {TABLE: {}}}


def _columns(chunk: Any) -> dict[str, list[Any]]:
    buffers = {
        Columns.OBS: chunk.observations,
        Columns.ACTIONS: chunk.actions,
        Columns.REWARDS: chunk.rewards,
    }
    return {name: recorded(its) for name, its in (buffers | chunk.extra_model_outputs).items()}


def write(table: Any, chunks: list[Any]) -> list[Ticket]:
    if not (chunks := list(filter(len, chunks))):
        return []
    given, form, columns = list(map(_columns, chunks)), {}, dict[str, Any]()
    for part, (first, *_) in given[0].items():
        cells = [its[part] for its in given]
        names = [f"{part} {leaf}" for leaf in range(len(tree.flatten(first)))]
        form[part] = tree.unflatten_as(first, names)
        if tree.is_nested(first):
            leaves = [list(map(list, zip(*map(tree.flatten, steps), strict=True))) for steps in cells]
            columns |= {name: [its[leaf] for its in leaves] for leaf, name in enumerate(names)}
        else:
            columns[names[0]] = cells
    tickets = [
        Ticket(
            secrets.randbits(63), form, 0, len(its), its.is_terminated, its.is_truncated or not its.is_done
        )
        for its in chunks
    ]
    table.put([ticket.row for ticket in tickets], columns)
    return tickets


def read(table: Any, tickets: list[Ticket], device: torch.device) -> dict[str, Any]:
    """What RLlib's connectors make: each ticket's steps, then one more that only values are computed for."""
    form = tickets[0].form
    columns = table.get([ticket.row for ticket in tickets], tree.flatten(form))
    starts, lengths, terminated, truncated = np.array(
        [(its.start, len(its), its.terminated, its.truncated) for its in tickets]
    ).T
    row = np.repeat(np.arange(len(tickets)), lengths + 1)
    step, final = np.arange(len(row)) - (np.cumsum(lengths + 1) - lengths - 1)[row], lengths[row] - 1

    def taken(part: str, name: str) -> torch.Tensor:
        values, edges = columns[name].values(), columns[name].offsets().numpy()
        places = (edges[:-1] + starts)[row] + (step if part == Columns.OBS else np.minimum(step, final))
        if not np.array_equal(places, np.arange(len(values))):
            values = values[places]
        return values.to(device, torch.float32 if values.dtype == torch.float64 else None)

    flags = {
        Columns.LOSS_MASK: step <= final,
        Columns.TERMINATEDS: (step == final) & (terminated[row] > 0),
        Columns.TRUNCATEDS: (step == final) & (truncated[row] > 0),
    }
    batch = {name: torch.from_numpy(its).to(device) for name, its in flags.items()}
    batch |= {part: tree.map_structure(partial(taken, part), names) for part, names in form.items()}
    batch[Columns.REWARDS] = batch[Columns.REWARDS].masked_fill(~batch[Columns.LOSS_MASK], 0)
    return batch


class _Length(SingleAgentEpisode):
    """All that estimating advantages asks of episodes."""

    def __init__(self, steps: int) -> None:
        self._steps, self.module_id = steps, None

    def __len__(self) -> int:
        return self._steps


class Runner:
    config: Any
    _weights_seq_no: int
    _table: Any = None
    _written: tuple[int, list[int]] = (-1, [])  # a version of the weights, and its rows

    def hand_over(self, chunks: list[Any]) -> list[Ticket]:
        self._table = self._table or plane_of(self.config, "actor").keyed(TABLE)
        if self._written[0] != self._weights_seq_no:  # Those have been trained on, or their tickets lost.
            self._table.clear(self._written[1])
            self._written = self._weights_seq_no, []
        tickets = write(self._table, chunks)
        self._written[1].extend(ticket.row for ticket in tickets)
        return tickets


def _has_tickets(training_data: Any) -> bool:
    return any(isinstance(one, Ticket) for one in training_data.episodes or ())


class Learner:
    config: Any
    module: Any
    _device: torch.device
    _learner_connector: Any
    _table: Any = None
    _minibatches: Minibatches | None = None

    def _create_iterator_if_necessary(self, **options: Any) -> Any:
        iterator = super()._create_iterator_if_necessary(**options)  # type: ignore[misc]
        if not _has_tickets(options["training_data"]):
            return iterator
        self._minibatches = self._minibatches or Minibatches()
        return self._minibatches.of(iterator)

    def _make_batch_if_necessary(self, training_data: Any) -> Any:
        if not _has_tickets(training_data):
            return super()._make_batch_if_necessary(training_data)  # type: ignore[misc]
        tickets = list(filter(len, training_data.episodes))
        self._table = self._table or plane_of(self.config, "learner").keyed(TABLE)
        batch = {DEFAULT_MODULE_ID: read(self._table, tickets, self._device)}
        if self.config.num_learners <= 1:  # so that a runner that dies leaves nothing
            self._table.clear([ticket.row for ticket in tickets])
        steps = sum(map(len, tickets)) + len(tickets)
        (estimate,) = self._learner_connector[GeneralAdvantageEstimation]
        batch = estimate(rl_module=self.module, batch=batch, episodes=[_Length(steps)])
        return MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(batch[DEFAULT_MODULE_ID])}, steps)
