"""A shard's payload: a ring of records that may span two tiers of memory, and arenas for the rest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.locks import run_to_completion
from conduit_hpc.memory import Memory
from conduit_hpc.memory.base import Int64s, copy_of
from conduit_hpc.memory.native import direct, inline, kernel
from conduit_hpc.table import ragged
from conduit_hpc.table.chunk_arena import ALIGNMENT, ChunkAllocator, ChunkArena
from conduit_hpc.table.field_update import FieldUpdate
from conduit_hpc.table.records import DeviceRecords, HostRecords
from conduit_hpc.table.rows import Rows, address, as_bytes, moved
from conduit_hpc.table.schema import Schema

Tiers = Sequence[tuple[Memory, int]]  # the rows in each of one or two memories, the faster first

# A "place" is a slot, or the capacity plus the slot of a step for the final observation after it, or NOWHERE.
NOWHERE = -1
MIN_COMPACTION_BYTES = 1 << 20
NO_SPANS: Int64s = np.empty((0, 0, 2), np.int64)
Layout = tuple[int, int, int, int, int]
_FIRST_BASE, _SPLIT, _SECOND_BASE, _RECORD_SIZE, CAPACITY = range(5)


@inline
def address_of_slot(layout: Layout, slot: int) -> int:
    base = layout[_FIRST_BASE] if slot < layout[_SPLIT] else layout[_SECOND_BASE]
    return base + slot * layout[_RECORD_SIZE]


@direct
@kernel("void(int64[::1], UniTuple(int64, 5), int64[::1])")
def _locate(places: Int64s, layout: Layout, finals: Int64s) -> None:
    capacity = layout[CAPACITY]
    for i in range(len(places)):
        place = places[i]
        if place >= capacity:
            places[i] = finals[place - capacity]
        else:
            places[i] = address_of_slot(layout, place) * (place != NOWHERE)


def _append_ragged(arena: ChunkArena, rows: Rows, until: int, oldest: int) -> Int64s:
    if not rows.flats:
        return NO_SPANS
    fields = zip(rows.flats, rows.ragged_sizes, strict=True)
    return np.array([ragged.spans_at(arena.append(flat, until, oldest), sizes) for flat, sizes in fields])


class Store:
    def __init__(
        self, schema: Schema, tiers: Tiers, reader: Memory, episodic: bool, reserved_bytes: int
    ) -> None:
        """`reader` is the memory that gathers from it, and addresses are as that sees them.

        Ragged values and final observations leave `reserved_bytes` of a GPU free.
        """
        self.schema, self.reader, self.writer = schema, reader, tiers[0][0]
        kind = DeviceRecords if self.writer.on_device else HostRecords
        size, tiers = schema.record_size, [tier for tier in tiers if tier[1]]
        self.tiers = [kind(schema, rows, self.writer, home.allocate(rows * size)) for home, rows in tiers]
        self.split, self.capacity = tiers[0][1], sum(rows for _, rows in tiers)
        first, second = (reader.reach(self.tiers[index].block) for index in (0, -1))
        self.layout = first, self.split, second - self.split * size, size, self.capacity
        self._allocator = ChunkAllocator(tiers[-1][0], reserved_bytes)
        self._ragged_arena = ChunkArena(self._allocator, self.writer, reader)
        self._final_arena = ChunkArena(self._allocator, self.writer, reader)
        self._overwritten_bytes = 0  # of ragged values, since the last compaction
        self.finals = np.zeros(self.capacity * episodic, np.int64)
        # For each ragged field and place, an address and a size. NOWHERE finds the last, which is empty.
        self.spans = np.zeros((len(schema.ragged), self.capacity * (1 + episodic) + 1, 2), np.int64)

    def tier_of(self, slot: int) -> tuple[Any, int]:
        """The records that hold a slot, and its index there."""
        return (self.tiers[0], slot) if slot < self.split else (self.tiers[1], slot - self.split)

    def runs(self, serial: int, count: int) -> Iterator[tuple[int, int, int]]:
        """Cuts `count` rows from `serial` on into runs that stay in one tier: (slot, first row, rows)."""
        first = 0
        while first < count:
            slot = (serial + first) % self.capacity
            rows = min(count - first, (self.split if slot < self.split else self.capacity) - slot)
            yield slot, first, rows
            first += rows

    def write(self, slot: int, rows: Rows, spans: Int64s) -> None:
        """Store one run. `spans` is its part of what `append_ragged` has returned."""
        records, index = self.tier_of(slot)
        records.write(index, rows)
        if rows.flats:
            self.spans[:, slot : slot + rows.size] = spans

    def append_ragged(self, rows: Rows, until: int, oldest: int) -> Int64s:
        """Copy in the rows' ragged values, and return their spans. The rest is as for `ChunkArena`."""
        return _append_ragged(self._ragged_arena, rows, until, oldest)

    def append_row_spans(self, slot: int, sources: Int64s, until: int, oldest: int) -> None:
        """Copy in one row's ragged values, given as (address, size) on the host, for this slot."""
        arena = self._ragged_arena
        spans = [(arena.append_span(source, size, until, oldest), size) for source, size in sources.tolist()]
        for field, span in enumerate(spans):  # only now, since an append may fail
            self.spans[field, slot] = span

    def reserve_finals(self, finals: Rows, oldest: int) -> None:
        size = finals.columns[0].nbytes
        for flat in finals.flats:
            size += ALIGNMENT + flat.nbytes
        self._final_arena.reserve_bytes(size, oldest)

    def append_finals(self, finals: Rows, until: int, oldest: int) -> tuple[int, Int64s]:
        """Copy in packed final observations. Return their first record's address, and their ragged spans."""
        first_address = self._final_arena.append(finals.columns[0], until, oldest)
        return first_address, _append_ragged(self._final_arena, finals, until, oldest)

    def prepare_overwrite(
        self, slots: Int64s, update: FieldUpdate, until: int, oldest: int
    ) -> Callable[[], None]:
        """Allocate for an update of these slots, and return an idempotent action that applies it."""
        schema, rows = self.schema, update.rows
        record_addresses = slots.copy()
        self.locate(record_addresses)
        moves = []  # each with its source, which must stay alive
        for index, column in zip(update.field_indices, rows.columns, strict=True):
            if size := schema.fixed[index].size:
                source = moved(as_bytes(column), self.reader.device)
                sizes = np.full(len(slots), size)
                sources = address(source) + size * np.arange(len(slots))
                targets = record_addresses + schema.offsets[index]
                moves.append((np.column_stack([sources, sizes, targets, sizes]), source))
        ragged_fields = list(schema.ragged)
        ragged_indices = [
            ragged_fields.index(index) for index in update.field_indices if index in schema.ragged
        ]
        rows = rows._replace(flats=[moved(flat, self.writer.device) for flat in rows.flats])
        spans = self.append_ragged(rows, until, oldest)
        self._overwritten_bytes += sum(flat.nbytes + ALIGNMENT for flat in rows.flats)

        def write_fields() -> None:
            self.settle()
            for field_moves, _ in moves:
                self.reader.move(field_moves)
            for ragged_index, field_spans in zip(ragged_indices, spans, strict=True):
                self.spans[ragged_index, slots] = field_spans
            if not self.writer.on_device:  # The host's next write must not precede a GPU's moves.
                self.reader.synchronize()

        return write_fields

    def compact_ragged_values(self, oldest: int, until: int) -> None:
        """Copy the live ragged values to a new arena once updates have replaced about half of them.

        Only eviction frees chunks, so updates alone would make the arena grow without a bound.
        """
        if self._overwritten_bytes < max(self._ragged_arena.size // 2, MIN_COMPACTION_BYTES):
            return
        slots = np.arange(max(oldest, until - self.capacity, 0), until) % self.capacity
        old_spans = self.spans[:, slots].reshape(-1, 2)
        arena = ChunkArena(self._allocator, self.writer, self.reader)
        target = arena.allocate_span(int(old_spans[:, 1].sum()), until, oldest)
        ragged.end_to_end(self.reader, old_spans, target)
        self.reader.synchronize()  # before the old chunks are freed
        spans = ragged.spans_at(target, old_spans[:, 1]).reshape(len(self.spans), -1, 2)

        def switch_arena() -> None:
            self.spans[:, slots] = spans
            self._ragged_arena = arena
            self._overwritten_bytes = 0

        run_to_completion(switch_arena)

    def settle(self) -> None:
        """Must come between writing and gathering."""
        for records in self.tiers:
            records.settle()

    def on_host(self, slot: int, count: int) -> NDArray[np.uint8] | None:
        """The records of one run, where they lie, unless that is on a GPU."""
        self.settle()
        self.writer.synchronize()
        (records, index), size = self.tier_of(slot), self.schema.record_size
        block = records.block
        return (
            None
            if block.on_device
            else block.owner[index * size : (index + count) * size].reshape(count, size)
        )

    def locate(self, places: Int64s) -> None:
        """Turns places into addresses."""
        _locate(places, self.layout, self.finals)

    def read(self, places: Int64s, labels: Int64s) -> Rows:
        """A packed copy on the host. It fills in the labels' ragged sizes."""
        self.settle()
        size, device = self.schema.record_size, self.reader.device
        records, addresses = torch.empty((len(places), size), dtype=torch.uint8, device=device), places.copy()
        self.locate(addresses)
        self.reader.gather(np.array([copy_of(size, 0, size, records.data_ptr(), 0)]), len(places), addresses)
        flats = []
        for line, spans in enumerate(self.spans[:, places], len(labels) - len(self.spans)):
            labels[line] = spans[:, 1]
            flats.append(torch.empty(int(labels[line].sum()), dtype=torch.uint8, device=device))
            ragged.end_to_end(self.reader, spans, flats[-1].data_ptr())
        return Rows([records.cpu().numpy()], [flat.cpu().numpy() for flat in flats], labels, packed=True)
