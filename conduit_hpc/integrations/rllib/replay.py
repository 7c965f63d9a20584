"""DQN and SAC: steps go into a table with a view, and each learner draws its own batches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.metrics import TD_ERROR_KEY

import conduit_hpc as conduit
from conduit_hpc.integrations.rllib.common import Steps, plane_of, recorded
from conduit_hpc.table.schema import mapped

TABLE = "replay"
FIRST_WAIT, LATER_WAIT = 0.05, 600  # seconds for a batch. At first, no step may have its successors yet.
BUFFERS = {"EpisodeReplayBuffer": False, "PrioritizedEpisodeReplayBuffer": True}


@dataclass
class Ticket(Steps):
    steps: int

    def __len__(self) -> int:
        return self.steps


def _fields(value: Any) -> Any:
    """A table's fields are named, so a tuple's members get their places as names."""
    if isinstance(value, tuple):
        value = {f"_{index}": member for index, member in enumerate(value)}
    return {key: _fields(member) for key, member in value.items()} if isinstance(value, dict) else value


def _struct(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    members = {key: _struct(member) for key, member in value.items()}
    return tuple(members.values()) if "_0" in members else members


def tables(config: Any) -> dict[str, Any]:
    """The job's. It takes one step of one environment, to see the fields."""
    probing = config.copy(copy_frozen=False).env_runners(num_envs_per_env_runner=1)
    runner = SingleAgentEnvRunner(config=probing)
    runner._callbacks = []
    try:
        episode, *_ = runner.sample(num_timesteps=1)
    finally:
        runner.stop()

    def declare(value: Any) -> dict[str, Any]:
        dtype = np.asarray(value).dtype  # RLlib's learner would convert float64 too.
        return {"shape": list(np.shape(value)), "dtype": "float32" if dtype == np.float64 else dtype.name}

    buffer, step = (
        config.replay_buffer_config,
        {"obs": episode.get_observations(0), "action": episode.get_actions(0)},
    )
    sampler = {
        "kind": "prioritized",
        "alpha": buffer.get("alpha", 1.0),
        "beta": buffer.get("beta") or 0,
        "eps": 1e-12,
    }
    table = {
        "capacity": buffer.get("capacity", 10_000),
        "batch_size": config.total_train_batch_size // max(config.num_learners, 1),
        "sampler": sampler if BUFFERS[buffer["type"]] else "uniform",
        "view": {"kind": "transitions", "n_step": config.n_step, "gamma": config.gamma},
        "fields": mapped(declare, _fields(step)) | {"reward": {"dtype": "float32"}},
    }
    return {"tables": {TABLE: table}}


class Episodes:
    """Writes episodes that arrive in chunks."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self._open: dict[tuple[str, int], tuple[Any, Any]] = {}  # by episode and step: a writer, its last obs

    def write(self, chunks: list[Any]) -> None:
        earlier, self._open = self._open, {}
        for chunk in chunks:
            writer = earlier.pop((chunk.id_, chunk.t_started), [None])[0] or self._table.writer()
            seen = recorded(chunk.observations)
            last = _fields(seen.pop())
            if seen:
                steps = {"obs": _stacked(seen), "action": _stacked(recorded(chunk.actions))}
                steps["reward"] = np.array(recorded(chunk.rewards), np.float32)
                writer.extend(steps, chunk.is_terminated, chunk.is_truncated, last)
            if not chunk.is_done:
                self._open[chunk.id_, chunk.t_started + len(seen)] = writer, last
        for writer, obs in earlier.values():  # Its environment has been reset, or has stepped unrecorded.
            writer.truncate(obs)


def _stacked(steps: list[Any]) -> Any:
    if not isinstance(steps[0], dict | tuple):
        return np.array(steps)
    return _fields(tree.map_structure(lambda *leaves: np.array(leaves), *steps))


def columns_of(batch: Any, view: Any) -> MultiAgentBatch:
    """What RLlib's own buffer and connectors make. Near an episode's end, `n_step` may be fewer."""
    discount = batch["discount"].numpy()
    terminated, n_step = discount == 0, np.full(len(discount), view.n_step)
    if view.n_step > 1 and 0 < view.gamma < 1:
        n_step[~terminated] = np.rint(np.log(discount[~terminated]) / math.log(view.gamma))
    columns = {
        Columns.OBS: _struct(batch["obs"]),
        Columns.NEXT_OBS: _struct(batch["next_obs"]),
        Columns.ACTIONS: _struct(batch["action"]),
        Columns.REWARDS: batch["reward"],
        Columns.TERMINATEDS: torch.from_numpy(terminated),
        "weights": batch.weights,
        "n_step": torch.from_numpy(n_step),
    }
    return MultiAgentBatch({DEFAULT_MODULE_ID: SampleBatch(columns)}, len(discount))


class Runner:
    config: Any
    _episodes: Episodes | None = None

    def hand_over(self, chunks: list[Any]) -> list[Ticket]:
        self._episodes = self._episodes or Episodes(plane_of(self.config, "actor").table(TABLE))
        self._episodes.write(chunks)
        return [Ticket(sum(map(len, chunks)))]


class Learner:
    config: Any
    metrics: Any
    _replay: Any = None
    _wait: float = FIRST_WAIT
    _columns_of = staticmethod(columns_of)

    def update(self, *, training_data: Any = None, _no_metrics_reduce: bool = False, **options: Any) -> Any:
        update: Any = super().update  # type: ignore[misc]
        if not isinstance(next(iter(getattr(training_data, "episodes", None) or ()), None), Ticket):
            return update(training_data=training_data, _no_metrics_reduce=_no_metrics_reduce, **options)
        if self._replay is None:
            self._replay = plane_of(self.config, "learner").table(TABLE)
        try:
            batch = self._replay.sample(timeout=self._wait)
        except TimeoutError:
            if self._wait == LATER_WAIT:
                raise
            return update(
                training_data=TrainingData(episodes=[]), _no_metrics_reduce=_no_metrics_reduce, **options
            )
        self._wait = LATER_WAIT
        update(
            training_data=TrainingData(batch=self._columns_of(batch, self._replay.view)),
            _no_metrics_reduce=True,
            **options,
        )
        if isinstance(self._replay.sampler, conduit.Prioritized):
            errors = self.metrics.peek((DEFAULT_MODULE_ID, TD_ERROR_KEY), default=())
            for its in list(errors)[-1:]:  # There are none if another learner had no batch.
                self._replay.update_priorities(batch.ids, its)
        return None if _no_metrics_reduce else self.metrics.reduce()


class Buffer:
    """What is left of it in the driver."""

    def __init__(self, learners: int) -> None:
        self._learners = learners

    def add(self, tickets: list[Ticket]) -> None:
        """Their steps are in the plane already."""

    def sample(self, num_items: int, **_: Any) -> list[Ticket]:
        return [Ticket(num_items // self._learners) for _ in range(self._learners)]

    def get_metrics(self) -> dict[str, Any]:
        return {}
