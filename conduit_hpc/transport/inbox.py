"""The ring in which one client hands rows to its owner.

The client is the only writer of `head`, and the owner of `tail`. Both count rows since the job started.
A write fills the slots from `head` on, and then commits by one store to `head`. Until that store it has no
effect, so it can be abandoned or repeated at any point.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.locks import retry_action
from conduit_hpc.memory import HOST, Block
from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.memory.shared import Word, words
from conduit_hpc.table.records import HostRecords
from conduit_hpc.table.rows import (
    DEFAULT_PRIORITY,
    PRIORITY,
    REWARD,
    STEP,
    VERSION,
    Rows,
    address,
    label_lines,
)
from conduit_hpc.table.schema import Row, Schema
from conduit_hpc.transport.errors import CorruptChannelError


class InboxSpec(NamedTuple):
    schema: Schema
    slot_count: int
    capacity: int  # the rows that may be pending, at most `slot_count`
    is_episodic: bool
    keeps_groups: bool  # whether it records where each write ends


class Inbox:
    """Rows are packed straight into shared memory and published at once, so none lingers in a client.

    A ragged field's values are contiguous, in one of two buffers that alternate with each wraparound.
    """

    device = HOST.device

    @staticmethod
    def sizes(spec: InboxSpec) -> list[int]:
        schema = spec.schema
        metadata_size = 8 * sum(map(math.prod, Inbox._get_metadata_shapes(spec)))
        ragged_sizes = [2 * spec.slot_count * schema.fields[index].size for index in schema.ragged]
        return [4 * Word.SIZE, metadata_size, schema.record_size * spec.slot_count, *ragged_sizes]

    @staticmethod
    def _get_metadata_shapes(spec: InboxSpec) -> list[tuple[int, ...]]:
        """Return the shapes of `_labels`, `_value_offsets` and `_group_ends`."""
        ragged_count = len(spec.schema.ragged)
        return [
            (label_lines(spec.is_episodic, ragged_count), spec.slot_count),
            (ragged_count, 2 * spec.slot_count),
            (spec.slot_count if spec.keeps_groups else 0,),
        ]

    def __init__(self, spec: InboxSpec, regions: Sequence[NDArray[np.uint8]]) -> None:
        _, metadata, records, *ragged = (
            region[:size] for region, size in zip(regions, self.sizes(spec), strict=True)
        )
        self.capacity = spec.capacity
        self._slot_count = spec.slot_count
        self._keeps_groups = spec.keeps_groups
        # The owner has seen the first `_declined` rows, and the table has no room for the last of them.
        self._head, self._tail, self._declined, self.overlaps = words(regions[0], 4)
        shapes = self._get_metadata_shapes(spec)
        parts = np.split(metadata.view(np.int64), np.cumsum(list(map(math.prod, shapes)))[:-1])
        # `_group_ends` has, for each slot, the value of `head` after the write that filled it.
        self._labels, self._value_offsets, self._group_ends = map(np.reshape, parts, shapes)
        self._priorities = self._labels[PRIORITY].view(np.float64)
        self._versions = self._labels[VERSION]
        self._records = HostRecords(spec.schema, spec.slot_count, HOST, Block.of(records))
        self._packed = records.reshape(spec.slot_count, -1)
        self._value_buffers = [field.reshape(2, -1) for field in ragged]
        self.write_count = self._head.get()  # the client's copy of `head`
        self.taken = 0  # the owner's count

    def _runs(self, position: int, count: int) -> Iterator[tuple[int, int]]:
        """Cuts `count` rows from `position` on where the ring wraps: (position, rows)."""
        while count:
            rows = min(count, self._slot_count - position % self._slot_count)
            yield position, rows
            position, count = position + rows, count - rows

    def _locate_values(self, position: int, labels: Int64s) -> list[NDArray[np.uint8]]:
        """Return the memory of each ragged field's values, for the run that starts at `position`.

        It records in `_value_offsets` where the next run's values start. That array spans two wraparounds,
        so a write that is never committed overwrites no entry that is in use.
        """
        wraparound, slot = divmod(position, self._slot_count)
        period = 2 * self._slot_count
        values = []
        for index, buffers in enumerate(self._value_buffers):
            start = self._value_offsets.item(index, position % period) if slot else 0
            end = start + int(labels[index - len(self._value_buffers)].sum())
            self._value_offsets[index, (position + labels.shape[1]) % period] = end
            values.append(buffers[wraparound % 2, start:end])
        return values

    # The client's side

    def room(self) -> int:
        return max(self.capacity - self.write_count + self._tail.get(), 0)

    def ensure_capacity(self, row_count: int) -> None:
        """Raise `capacity` to `row_count`, as far as the ring has slots."""
        self.capacity = max(self.capacity, min(row_count, self._slot_count))

    def is_held_back(self) -> bool:
        """Whether rows wait for the table, and not for the owner."""
        return self._declined.get() > self._tail.get()

    def try_pack(self, rows: Row, expected: int, room: int) -> int:
        slot = self.write_count % self._slot_count
        count = self._records.try_pack(rows, expected, slot, min(self._slot_count - slot, room))
        if self._value_buffers and count:
            labels, (sources, sizes) = self._labels[:, slot : slot + 1], self._records.spans.T.tolist()
            labels[-len(sizes) :, 0] = sizes
            for flat, source in zip(self._locate_values(self.write_count, labels), sources, strict=True):
                HOST.copy(address(flat), source, len(flat))
        return count

    def commit(self, count: int, priorities: Floats, version: int) -> None:
        slot = self.write_count % self._slot_count
        slots = slot if count == 1 else slice(slot, slot + count)
        if len(priorities):
            self._priorities[slot : slot + count] = priorities
        else:
            self._priorities[slots] = DEFAULT_PRIORITY
        self._versions[slots] = version
        if self._keeps_groups:
            self._group_ends[slots] = self.write_count + count
        self._publish_rows(count)

    def commit_steps(self, labels: Int64s, priorities: Floats, version: int) -> None:
        slot, count = self.write_count % self._slot_count, labels.shape[1]
        self._labels[STEP : REWARD + 1, slot : slot + count] = labels[STEP : REWARD + 1]
        self.commit(count, priorities, version)

    def write(self, rows: Rows) -> None:
        first = self.write_count
        for position, count in self._runs(first, rows.size):
            run, slot = rows.part(position - first, count), position % self._slot_count
            self._records.write(slot, run)
            self._labels[:, slot : slot + count] = run.labels
            if self._keeps_groups:
                self._group_ends[slot : slot + count] = first + rows.size
            for flat, values in zip(self._locate_values(position, run.labels), run.flats, strict=True):
                flat[:] = values
        self._publish_rows(rows.size)

    def _publish_rows(self, row_count: int) -> None:
        try:
            self.write_count += row_count
            self._head.set(self.write_count)
        except BaseException:
            retry_action(self._reload_write_count)
            raise

    def _reload_write_count(self) -> None:
        self.write_count = self._head.get()

    # The owner's side

    def pending(self) -> int:
        row_count = self._head.get() - self.taken
        if not 0 <= row_count <= self._slot_count:
            raise CorruptChannelError(
                f"an ingestion ring of {self._slot_count:,} slots has head={self.taken + row_count:,} "
                f"and tail={self.taken:,}"
            )
        return row_count

    def take(self, count: int) -> list[Rows]:
        """The next rows. They stay as they are until `release`."""
        runs = self._get_rows(count)
        self.taken += count
        return runs

    def peek(self) -> list[Rows]:
        """All that is pending, which stays so."""
        return self._get_rows(self.pending())

    def _get_rows(self, count: int) -> list[Rows]:
        runs = []
        for position, rows in self._runs(self.taken, count):
            slots = slice(position % self._slot_count, position % self._slot_count + rows)
            labels = self._labels[:, slots]
            values = self._locate_values(position, labels)
            runs.append(Rows([self._packed[slots]], [*values], labels, packed=True))
        return runs

    def count_group_remainder(self) -> int:
        """Return the pending rows that were written together with the last row taken.

        Call it between `take` and `release`, after which the client may overwrite that row's slot.
        """
        if not self._keeps_groups:
            return 0
        return self._group_ends.item((self.taken - 1) % self._slot_count) - self.taken

    def has_dealt_with(self, rows: int) -> bool:
        """Whether so many have been taken or declined."""
        return max(self._declined.get(), self._tail.get()) >= rows

    def release(self) -> None:
        self._tail.set(self.taken)

    def decline(self, rows: int) -> None:
        self._declined.set(rows)

    def close(self) -> None:
        """Leaves no room, so that the client's next write has to ask why."""
        self._tail.set(-self._slot_count)
