"""The core of every table: a ring of rows, and the state that samples from it.

A write has two phases. The first allocates, and changes nothing that a reader can see. The second copies the
payload and commits each run by advancing `write_count`. It is idempotent, and is repeated after an exception.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from conduit_hpc.locks import run_to_completion
from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.memory.native import direct, kernel
from conduit_hpc.table import commit, draws
from conduit_hpc.table.census import (
    COUNTED,
    DRAWABLE,
    DRAWABLES,
    DROPPED,
    SIZE,
    STALE,
    WRITE_COUNT,
    Census,
    States,
)
from conduit_hpc.table.field_update import FieldUpdate
from conduit_hpc.table.ids import Names
from conduit_hpc.table.priorities import PriorityTree
from conduit_hpc.table.rows import VERSION, Rows, label_lines, labels_of
from conduit_hpc.table.rules import Prioritized
from conduit_hpc.table.schema import Row
from conduit_hpc.table.spec import UNLIMITED, TableSpec
from conduit_hpc.table.store import Store

NO_PRIORITIES: Floats = np.empty(0)
SEARCH_BLOCK_ROWS = 1024
NOT_STORED = -1  # in place of a slot
_NO_VERSIONS: Int64s = np.empty(0, np.int64)
_NO_STATES: States = np.empty(0, np.uint8)


@direct
@kernel("void(int64[::1], int64, int64, int64, uint8[::1])")
def _convert_to_slots(numbers: Int64s, oldest: int, write_count: int, capacity: int, states: States) -> None:
    """Replace each sequence number by its slot, or by NOT_STORED."""
    first_slot = oldest % capacity
    for index in range(len(numbers)):
        slot = first_slot + numbers[index] - oldest
        slot = slot if slot < capacity else slot - capacity
        is_stored = oldest <= numbers[index] < write_count and not (states.size and states[slot] == STALE)
        numbers[index] = slot if is_stored else NOT_STORED


@direct
@kernel("int64(int64[:, ::1], int64[::1], int64, int64, int64, int64, uint8[::1])")
def _pick_ring_positions(
    draw: Int64s, positions: Int64s, origin: int, oldest: int, write_count: int, capacity: int, states: States
) -> int:
    """Fill in the slots of the positions that hold a row, and return their number."""
    first_slot = oldest % capacity
    origin_slot = origin % capacity
    row_count = 0
    for position in positions:
        slot = origin_slot + position
        slot = slot if slot < capacity else slot - capacity
        age_rank = slot - first_slot if slot >= first_slot else slot - first_slot + capacity
        is_stored = 0 <= position < capacity and age_rank < write_count - oldest
        if is_stored and not (states.size and states[slot] == STALE):
            draw[draws.SLOT, row_count] = slot
            row_count += 1
    return row_count


class Identity(NamedTuple):
    """Shard `index` of the `shards` of the table whose ids carry `tag`."""

    seed: np.random.SeedSequence
    tag: int
    index: int = 0  # type: ignore[assignment]
    shards: int = 1


class Shard:
    """A replay buffer of loose rows. It is single-threaded and trusts its input: callers check and wait."""

    def __init__(self, spec: TableSpec, store: Store, identity: Identity) -> None:
        self.store, self.capacity, self.device = store, store.capacity, store.writer.device
        judges = spec.max_staleness is not None
        self.census = Census(self.capacity, judges) if spec.view or (judges and not spec.is_queue) else None
        self.tree = None
        if isinstance(spec.sampler, Prioritized):
            self.tree = PriorityTree(self.capacity, spec.sampler, self.census.states if self.census else None)
        self._tree_arrays = self.tree.arrays if self.tree else commit.NO_TREE
        self._first_tier: Any = store.tiers[0]
        self._is_ragged = bool(store.schema.ragged)
        self.write_count = 0  # the sequence number of the next row
        self.copies = 0  # the slots written so far that hold no new row
        self.removed = 0  # Rows before this sequence number have been cleared or dequeued.
        # A commit must not allocate. These pages stay unmapped until a row has a version other than 0.
        self.version_storage = np.zeros(self.capacity, np.int64)
        self.versions = _NO_VERSIONS
        self.random = draws.random_state(identity.seed)
        self.names = Names(identity.tag, identity.index, identity.shards, self.capacity)

    @property
    def inserted(self) -> int:
        return self.write_count - self.copies

    @property
    def oldest(self) -> int:
        """The sequence number of the oldest stored row."""
        return max(self.write_count - self.capacity, self.removed)

    @property
    def size(self) -> int:
        return self.census.counts.item(SIZE) if self.census else self.write_count - self.oldest

    @property
    def mass(self) -> float:
        if self.tree:
            return self.tree.total
        if self.census:
            return self.census.counts.item(DRAWABLES)
        row_count = self.write_count - self.removed
        return row_count if row_count < self.capacity else self.capacity

    @property
    def least_mass(self) -> float:
        return self.tree.least if self.tree else 1.0

    @property
    def dropped(self) -> int:
        return self.census.counts.item(DROPPED) if self.census else 0

    @property
    def oldest_version(self) -> int:
        """No row has an older one."""
        return self.census.floor if self.census else 0

    @property
    def _oldest_readable(self) -> int:
        """The sequence number of the oldest row whose ragged values must stay intact."""
        return self.oldest

    # Writing

    def room(self) -> int:
        return UNLIMITED

    def try_pack(self, rows: Row, expected: int, room: int) -> int:
        index = slot = self.write_count % self.capacity
        records = self._first_tier
        if slot >= records.count:
            records, index = self.store.tier_of(slot)
        if self._is_ragged:
            if not room or (sources := records.find_ragged_values(rows, expected)) is None:
                return 0
            self.store.append_row_spans(slot, sources, self.write_count + 1, self._oldest_readable)
        free_rows = records.count - index
        return records.try_pack(rows, expected, index, free_rows if free_rows < room else room)

    def commit(self, count: int, priorities: Floats, versions: int | Int64s) -> None:
        """Take in the rows whose records have just been written. It may be repeated until it succeeds."""
        if self.tree or self.versions is not _NO_VERSIONS or type(versions) is not int or versions:
            self._set_row_metadata(count, priorities, versions)
        if self.census:
            self._commit_in_kernel(commit.commit_rows, count, COUNTED | DRAWABLE)
        else:
            self.write_count += count

    def write(self, rows: Rows, source: int = 0) -> None:
        """`source` tells apart the clients whose writers number their streams alike."""
        if rows.size:
            run_to_completion(self._prepare_write(rows, source))

    def _prepare_write(self, rows: Rows, source: int) -> Callable[[], None]:
        """Run the first phase of a write, and return the second."""
        start = self.write_count
        spans = self.store.append_ragged(rows, start + rows.size, self._oldest_readable)

        def write_remaining_runs() -> None:
            for run, _ in self._store_remaining_runs(rows, spans, start):
                self.commit(run.size, run.priorities, run.labels[VERSION])

        return write_remaining_runs

    def _store_remaining_runs(self, rows: Rows, spans: Int64s, start: int) -> Iterator[tuple[Rows, int]]:
        """Copy each uncommitted run of `rows`, and yield it with its index there. The caller commits it."""
        committed_count = self.write_count - start
        for slot, offset, count in self.store.runs(self.write_count, rows.size - committed_count):
            first = committed_count + offset
            run = rows.part(first, count)
            self.store.write(slot, run, spans[:, first : first + count])
            yield run, first

    def _set_row_metadata(self, count: int, priorities: Floats, versions: int | Int64s) -> None:
        slot = self.write_count % self.capacity
        if self.tree:
            self.tree.insert(slot, count, priorities)
        if self.versions is _NO_VERSIONS:
            if not (versions if isinstance(versions, int) else np.count_nonzero(versions)):
                return
            self.versions = self.version_storage
        self.versions[slot : slot + count] = versions

    def _commit_in_kernel(
        self, commit_kernel: Callable[..., None], count: int, state: int, *arguments: Any
    ) -> None:
        census = self.census
        assert census
        try:
            commit_kernel(
                census.arrays, self._tree_arrays, self.versions, count, state, census.floor, *arguments
            )
            self.write_count += count
        except BaseException:
            self.write_count = census.counts.item(WRITE_COUNT)  # which tells whether the kernel has run
            raise

    # Sampling

    def peek_rows(self, count: int) -> Int64s:
        """Pick rows without removing any, and return the matrix described in `draws`."""
        draw = np.empty((draws.LINES, count), np.int64)
        self._pick(draw)
        return self._label(draw, bool(self.tree))

    draw = peek_rows

    def _pick(self, draw: Int64s) -> None:
        if self.tree:
            self.tree.pick(self.random, draw)
        elif self.census:
            self.census.pick(draw, self.random, self.removed, self.write_count)
        else:
            draws.pick_uniformly(draw, self.random, self.removed, self.write_count, self.capacity)

    def _label(self, draw: Int64s, has_masses: bool) -> Int64s:
        names = self.names
        draws.label(
            draw, self.store.layout, self.versions, self.write_count, names.first, names.shards, has_masses
        )
        if names.inherited.size and names.inherits(self.write_count):
            names.rename(draw[draws.ID])
        return draw

    def skip(self, count: int) -> None:
        """Passes over the rows of a draw that nobody takes."""

    def script(self, draw: Int64s) -> tuple[Int64s, list[Int64s]]:
        """The script for the gather of a draw, and the spans of each of the batch's ragged fields."""
        spans = self.store.spans
        return draw[draws.ADDRESS], list(spans[:, draw[draws.SLOT]]) if spans.size else []

    def update(self, update: Int64s) -> None:
        """Takes the matrix described in `updates`."""
        if self.tree:
            names = self.names
            if names.base:
                update = np.array([names.find_sequence_numbers(update[0]) * names.shards, update[1]])
            self.tree.update(update, names.shards, self.write_count, self.removed)

    def expire(self, floor: int) -> None:
        """Drops the rows older than version `floor`."""
        if (census := self.census) and floor > census.floor:
            commit.expire_rows(census.arrays, self._tree_arrays, self.versions, floor)
            census.floor = floor

    # Row access

    def find_slots(self, ids: Int64s) -> Int64s:
        """The slot of each id's row, or NOT_STORED if this shard does not hold it."""
        slots = self.names.find_sequence_numbers(ids)
        states = self.census.states if self.census else _NO_STATES
        _convert_to_slots(slots, self.oldest, self.write_count, self.capacity, states)
        return slots

    def iterate_ids(self, batch_size: int) -> Iterator[Int64s]:
        """The ids of the rows that are stored now, oldest first. The shard may change between batches."""
        return self._iterate_ids(self.oldest, self.write_count, batch_size)

    def _iterate_ids(self, start: int, stop: int, batch_size: int) -> Iterator[Int64s]:
        while True:
            ids, start = self.list_ids(start, stop, batch_size)
            if not len(ids):
                return
            yield ids

    def list_ids(self, start: int, stop: int, max_count: int) -> tuple[Int64s, int]:
        """The ids of the first `max_count` rows with sequence numbers in [start, stop), and the next `start`.

        It leaves out evicted and stale rows, and copies of another shard's steps.
        """
        parts = [np.empty(0, np.int64)]
        start = max(start, self.oldest)
        while start < stop and max_count:
            # Searching in blocks bounds the number of passes over a stretch of stale rows.
            sequence_numbers = np.arange(start, min(start + max(max_count, SEARCH_BLOCK_ROWS), stop))
            start += len(sequence_numbers)
            if self.census:
                is_counted = self.census.states[sequence_numbers % self.capacity] & COUNTED > 0
                sequence_numbers = sequence_numbers[is_counted]
            if len(sequence_numbers) > max_count:
                start = int(sequence_numbers[max_count])
            parts.append(sequence_numbers[:max_count])
            max_count -= len(parts[-1])
        return self.names.of(np.concatenate(parts)), start

    def describe_slots(self, slots: Int64s) -> Int64s:
        """The matrix described in `draws` for these slots, with masses of 1. It leaves out NOT_STORED."""
        slots = slots[slots != NOT_STORED]
        draw = np.empty((draws.LINES, len(slots)), np.int64)
        draw[draws.SLOT] = slots
        return self._label(draw, False)

    def describe_ring_positions(self, positions: Int64s, origin: int) -> Int64s:
        """`describe_slots` for the slots `(origin + positions) % capacity` that hold a row."""
        draw = np.empty((draws.LINES, len(positions)), np.int64)
        states = self.census.states if self.census else _NO_STATES
        row_count = _pick_ring_positions(
            draw, positions, origin, self.oldest, self.write_count, self.capacity, states
        )
        return self._label(draw if row_count == len(positions) else draw[:, :row_count].copy(), False)

    def read(self, places: Int64s) -> Rows:
        """A packed copy on the host, with the rows' versions."""
        labels = labels_of(label_lines(False, len(self.store.spans)), len(places), NO_PRIORITIES, 0)
        if len(self.versions):
            labels[VERSION] = self.versions[places % self.capacity]
        return self.store.read(places, labels)

    def overwrite_rows(self, slots: Int64s, update: FieldUpdate) -> None:
        """Write row i of `update` to `slots[i]`, unless that is NOT_STORED. The slots must be distinct."""
        self.check_can_overwrite()
        is_stored = slots != NOT_STORED
        if not is_stored.any():
            return
        if not is_stored.all():
            slots, update = slots[is_stored], update.select(is_stored)
        self.store.compact_ragged_values(self._oldest_readable, self.write_count)
        write_fields = self.store.prepare_overwrite(slots, update, self.write_count, self._oldest_readable)

        def write_fields_and_metadata() -> None:
            write_fields()
            self._overwrite_metadata(slots, update)

        run_to_completion(write_fields_and_metadata)

    def check_can_overwrite(self) -> None:
        """Raise ValueError if an update could not reach every copy of a row."""

    def _overwrite_metadata(self, slots: Int64s, update: FieldUpdate) -> None:
        """Update whatever is derived from a row's fields."""

    def clear(self) -> None:
        """Remove all rows. Sequence numbers continue, so the rows' ids stay invalid."""
        run_to_completion(self._remove_all_rows)

    def _remove_all_rows(self) -> None:
        for slot, _, count in self.store.runs(self.oldest, self.write_count - self.oldest):
            if self.census:
                self.census.clear_slots(slot, count)
            if self.tree:
                self.tree.clear_slots(slot, count)
        if self.tree:
            self.tree.highest = 0
        self.removed = self.write_count
