"""RLlib's own minibatches, in its own order, with the observations gathered once and a step ahead.

Its iterator copies every column to shuffle it, and again to cut it. Here it gets their numbers instead.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import tree
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator

from conduit_hpc.table.outputs import HostSlot
from conduit_hpc.table.schema import Schema

LEAST_BYTES = 1 << 20  # of a minibatch's observations. Fewer are not worth a thread.
SLOTS = 3  # for the last minibatch, this one and the next


class Minibatches:
    def __init__(self) -> None:
        self._slots: list[HostSlot] = []

    def of(self, iterator: Any) -> Any:
        if type(iterator) is not MiniBatchCyclicIterator:
            return iterator
        leaves = tree.flatten(iterator._batch[DEFAULT_MODULE_ID][Columns.OBS])
        size = sum(leaf[0].nbytes for leaf in leaves if leaf.is_cpu) * iterator._minibatch_size
        return self._gathered(iterator) if size >= LEAST_BYTES else iterator

    def _gathered(self, iterator: Any) -> Iterator[Any]:
        batch = iterator._batch[DEFAULT_MODULE_ID]
        observations, batch[Columns.OBS] = batch[Columns.OBS], torch.arange(len(batch))
        with ThreadPoolExecutor(1) as helper:
            coming: Future[Any] | None = None
            for minibatch in iterator:
                current, coming = coming, helper.submit(self._fill, minibatch, observations)
                if current:
                    yield current.result()
            if coming:
                yield coming.result()

    def _fill(self, minibatch: Any, observations: Any) -> Any:
        columns, leaves = minibatch[DEFAULT_MODULE_ID], tree.flatten(observations)
        numbers = columns[Columns.OBS]
        slot = next((its for its in self._slots if its.rows == len(numbers) and its.is_free()), None)
        if slot is None:
            slot = HostSlot(
                Schema.like({f"_{n:04}": leaf[0] for n, leaf in enumerate(leaves)}, batched=False),
                len(numbers),
            )
            self._slots = [slot, *self._slots][:SLOTS]
        filled = [
            torch.index_select(leaf, 0, numbers, out=out)
            for leaf, out in zip(leaves, slot.tensors(), strict=True)
        ]
        columns[Columns.OBS] = tree.unflatten_as(observations, filled)
        return minibatch
