"""Shards whose rows leave once they are read."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.locks import run_to_completion
from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.table import draws
from conduit_hpc.table.shard import Identity, Shard
from conduit_hpc.table.spec import UNLIMITED, TableSpec
from conduit_hpc.table.store import Store

SWEEP_BYTES = 16 << 20


class QueueShard(Shard):
    def __init__(self, spec: TableSpec, store: Store, identity: Identity) -> None:
        super().__init__(spec, store, identity)
        self._dropped = 0
        self.spare = 0  # rows that stay readable after they are removed
        self._judges, self._oldest_version = spec.max_staleness is not None, UNLIMITED

    @property
    def size(self) -> int:
        return self.write_count - self.removed

    @property
    def mass(self) -> float:
        return self.size

    @property
    def dropped(self) -> int:
        return self._dropped

    @property
    def oldest_version(self) -> int:
        return self._oldest_version

    @property
    def _oldest_readable(self) -> int:
        return self.removed - self.spare

    def room(self) -> int:
        return self.capacity - self.write_count + self.removed

    def draw(self, count: int) -> Int64s:
        draw = self.peek_rows(count)
        self.consume_rows(count)
        return draw

    def consume_rows(self, count: int) -> None:
        """Remove the rows that `peek_rows(count)` has returned, in one step."""
        self.removed += count

    def skip(self, count: int) -> None:
        self.draw(count)

    def resume(self, dropped: int) -> None:
        """Follows the restoring of its rows."""
        self._dropped = dropped
        if self._judges:
            self._oldest_version = int(self._held_versions().min(initial=UNLIMITED))

    def freshness(self, floor: int) -> NDArray[np.bool_]:
        """For each row, oldest first, whether it has at least this version."""
        return self._held_versions() >= floor

    def expire(self, floor: int) -> None:
        """Fresh rows that have stale ones behind them go round to the back, so that no gap is left."""
        if floor <= self._oldest_version:
            return
        versions = self._held_versions()
        fresh = versions >= floor
        stale_count = len(fresh) - int(np.count_nonzero(fresh))
        oldest_version = int(versions[fresh].min(initial=UNLIMITED))
        dropped_count = self._dropped + stale_count
        first_fresh = self.removed + stale_count
        requeue_fresh_rows = self._prepare_requeue(fresh) if fresh[:stale_count].any() else None

        def drop_stale_rows() -> None:
            if requeue_fresh_rows:
                requeue_fresh_rows()
            else:
                self.removed = first_fresh
            self._dropped = dropped_count
            self._oldest_version = oldest_version

        run_to_completion(drop_stale_rows)

    def _prepare_requeue(self, is_fresh: NDArray[np.bool_]) -> Callable[[], None]:
        """Return an idempotent action that dequeues every row, and enqueues the fresh ones with their ids."""
        first, end, inserted_count = self.removed, self.write_count, self.inserted
        ids = self.names.of(first + np.flatnonzero(is_fresh))
        step = max(SWEEP_BYTES // self.store.schema.row_size, 1)
        pending: list[tuple[int, Callable[[], None]]] = []  # a piece's end and its write

        def requeue_remaining_rows() -> None:
            while pending or self.removed < end:
                if not pending:
                    offsets = np.flatnonzero(is_fresh[self.removed - first :][:step])
                    rows = self.read((self.removed + offsets) % self.capacity)
                    pending.append((min(self.removed + step, end), self._prepare_write(rows, 0)))
                self.removed, write_rows = pending[0]
                write_rows()
                pending.clear()
            self.copies = self.write_count - inserted_count
            self.names.assign_ids(end, ids)

        return requeue_remaining_rows

    def iterate_ids(self, batch_size: int) -> Iterator[Int64s]:
        """`expire` may give rows new sequence numbers meanwhile, so this lists all ids at once."""
        ids = self.names.of(np.arange(self.removed, self.write_count))
        return (ids[start : start + batch_size] for start in range(0, len(ids), batch_size))

    def _remove_all_rows(self) -> None:
        self.removed = self.write_count
        self._oldest_version = UNLIMITED

    def _held_slots(self, count: int) -> Int64s:
        first = self.removed % self.capacity
        slots = np.arange(first, first + count)
        return slots % self.capacity if first + count > self.capacity else slots

    def _held_versions(self) -> Int64s:
        return (
            self.versions[self._held_slots(self.size)]
            if len(self.versions)
            else np.zeros(self.size, np.int64)
        )

    def _pick(self, draw: Int64s) -> None:
        draw[draws.SLOT] = self._held_slots(draw.shape[1])

    def commit(self, count: int, priorities: Floats, versions: int | Int64s) -> None:
        if self._judges:
            oldest = versions if isinstance(versions, int) else int(versions.min())
            self._oldest_version = min(self._oldest_version, oldest)
        super().commit(count, priorities, versions)


class EpochShard(QueueShard):
    """It draws its rows in a shuffled order, epoch after epoch, until it is cleared."""

    def __init__(self, spec: TableSpec, store: Store, identity: Identity) -> None:
        super().__init__(spec, store, identity)
        self.order: Int64s = np.empty(0, np.int64)  # the rest of this epoch

    def consume_rows(self, count: int) -> None:
        self.order = self.order[count:]

    def _remove_all_rows(self) -> None:
        super()._remove_all_rows()
        self.order = self.order[:0]

    def _pick(self, draw: Int64s) -> None:
        """A draw never reaches past an epoch's end."""
        if not len(self.order):
            order = self._held_slots(self.size)
            draws.shuffle(order, self.random)
            self.order = order
        draw[draws.SLOT] = self.order[: draw.shape[1]]
