"""Lets the table sample, for the options that TorchRL's samplers lack."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data.replay_buffers import Sampler

from conduit_hpc.integrations.torchrl.storage import TableStorage
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.rules import Epochs, Prioritized
from conduit_hpc.table.spec import MAX_CAPACITY

SEED_LIMIT = 2**62


class TableSampler(Sampler):
    """Its state is the table's. Unless the table `has_seed`, torch's generator seeds each sample."""

    def __init__(self, has_seed: bool) -> None:
        self._has_seed = has_seed
        self._reader_thread: int | None = None  # the last one that sampled
        self._writer_threads: set[int] = set()

    def sample_rows(self, storage: TableStorage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        table = storage.columns.table
        if not (storage.columns.may_wait or len(table)):
            raise RuntimeError("Cannot sample from an empty storage.")
        self._prepare_read(storage)
        return _convert_batch(
            storage, table.sample(batch_size, timeout=None if storage.columns.may_wait else 0)
        )

    def iterate_rows(self, storage: TableStorage) -> Iterator[Any]:
        self._prepare_read(storage)
        for batch in storage.columns.table:
            yield _convert_batch(storage, batch)[0]

    def prepare_write(self, storage: TableStorage, row_count: int) -> None:
        """Discard a full generation if its reader is the caller, which would otherwise wait for itself."""
        self._writer_threads.add(threading.get_ident())
        table = storage.columns.table
        if (
            isinstance(table.sampler, Epochs)
            and self._reader_thread == threading.get_ident()
            and len(table) + row_count > table.capacity
        ):
            storage._empty()

    def sample(self, storage: TableStorage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        info = self.sample_rows(storage, batch_size)[1]
        return info.pop("index"), info

    def can_sample(self, storage: TableStorage, batch_size: int) -> bool:
        return storage.columns.table.can_sample(batch_size)

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """`index` holds ids or ring positions. A row with several priorities gets the highest."""
        ring = storage.columns.ring
        index = torch.as_tensor(index).cpu()
        if not isinstance(ring.table.sampler, Prioritized) or not index.numel():
            return
        ids = index.reshape(len(index) if index.ndim else 1, -1)[:, 0].numpy().astype(np.int64)
        priorities = torch.as_tensor(priority).detach()
        priorities = priorities.reshape(1).expand(len(ids)) if priorities.numel() == 1 else priorities
        priorities = reduce_priorities(priorities, len(ids))
        if (is_position := ids <= MAX_CAPACITY).any():
            if ids[is_position].max() >= ring.filled_count:
                raise IndexError(f"index {ids[is_position].max()} is out of bounds for {len(storage)} rows")
            is_row = ids >= 0  # TorchRL marks a row that was not written with -1.
            ids[is_position & is_row] = ring.get_ids(ids[is_position & is_row])
            ids = ids[is_row]
            priorities = priorities[is_row]
        ring.table.update_priorities(ids, priorities)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict:
            raise ValueError("this state was saved with one of TorchRL's samplers: pass the same sampler")

    def dumps(self, path: Any) -> None:
        """The buffer saves the table."""

    def loads(self, path: Any) -> None:
        """The buffer loads the table."""

    def _empty(self) -> None:
        """The storage clears the table."""

    def _prepare_read(self, storage: TableStorage) -> None:
        self._reader_thread = threading.get_ident()
        table = storage.columns.table
        is_incomplete = isinstance(table.sampler, Epochs) and len(table) < table.capacity
        if is_incomplete and self._writer_threads == {self._reader_thread}:
            raise RuntimeError(
                f"Epochs samples a full generation of {table.capacity:,} rows, but the buffer holds "
                f"{len(table):,} and no other thread writes to it: extend it first, or pass TorchRL's "
                "SamplerWithoutReplacement"
            )
        if not self._has_seed:
            device = self._rng.device if self._rng is not None else "cpu"
            table.reseed(int(torch.randint(SEED_LIMIT, (), generator=self._rng, device=device)))


def reduce_priorities(priorities: torch.Tensor, row_count: int) -> torch.Tensor:
    if priorities.numel() == row_count:
        return priorities.detach().reshape(row_count)
    if priorities.shape[:1] != (row_count,) and row_count > 1:
        raise ValueError(f"got priorities of shape {list(priorities.shape)} for {row_count} rows")
    return priorities.detach().reshape(row_count, -1).amax(1)


def _convert_batch(storage: TableStorage, batch: Batch) -> tuple[Any, dict[str, Any]]:
    columns = storage.columns
    if is_prioritized := isinstance(columns.table.sampler, Prioritized):
        # With ids, the table can drop a priority update for a row that has been evicted since.
        info = {"index": batch.ids, "priority_weight": batch.weights}
    if columns.extras or not is_prioritized:
        positions = columns.ring.get_positions(batch.ids.numpy(force=True))
        columns.add_extras(batch, positions)
        if not is_prioritized:
            info = {"index": torch.from_numpy(positions).to(storage.device)}
    batch.update({key: storage.expand_to_row_shape(values) for key, values in info.items()})
    data = storage.structure.build(batch, (len(batch.ids),), storage.device)
    if storage.has_table_transform:  # Its results may have any shape and device, so they are validated.
        data = TensorDict(data.to_dict(), data.batch_size, data.device, data.names)
    return data, info
