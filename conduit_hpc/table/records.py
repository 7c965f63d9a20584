"""An array of records, in host or device memory."""

import numpy as np

from conduit_hpc.memory import HOST, Block, Memory
from conduit_hpc.memory.base import IN_ORDER, NO_SCRIPT, SOURCE
from conduit_hpc.table.recognizer import Recognizer
from conduit_hpc.table.rows import Rows, address
from conduit_hpc.table.schema import Schema

STAGING_BYTES = 4 << 20


class Records:
    def __init__(self, schema: Schema, count: int, memory: Memory, block: Block | None = None) -> None:
        """`memory` does the writing. A GPU's may be given a block of the host."""
        self.count, self.memory, self._size = count, memory, schema.record_size
        self.block = block or memory.allocate(count * self._size)
        base, places = memory.reach(self.block), zip(schema.fixed, schema.offsets, strict=True)
        self._packing = np.array(
            [[0, field.size, base + at, self._size, field.size, IN_ORDER, 1] for field, at in places]
        )
        self._sources = self._packing[:, SOURCE].data

    def write(self, slot: int, rows: Rows) -> None:
        """Packed rows lie on the host, and others in the writing memory."""
        if rows.packed:
            return self._copy(slot, address(rows.columns[0]), rows.size)
        for index, column in enumerate(rows.columns):
            self._sources[index] = address(column)
        self.memory.gather(self._packing, rows.size, NO_SCRIPT, slot)

    def settle(self) -> None:
        """Must come between writing and gathering."""

    def _copy(self, slot: int, source: int, count: int) -> None:
        """From the host."""
        memory = self.memory
        if not self.block.on_device:
            memory.synchronize()  # A GPU may still be reading these slots.
            memory = HOST
        memory.copy(self.block.address + slot * self._size, source, count * self._size)


class HostRecords(Records):
    def __init__(self, schema: Schema, count: int, memory: Memory = HOST, block: Block | None = None) -> None:
        super().__init__(schema, count, memory, block)
        recognizer = Recognizer(schema, self._packing)
        self.try_pack, self.spans = recognizer.pack, recognizer.spans
        self.find_ragged_values = recognizer.find_ragged_values


class DeviceRecords(Records):
    """Rows from the host are packed there, and cross to the GPU together when they are first needed."""

    def __init__(self, schema: Schema, count: int, memory: Memory, block: Block | None = None) -> None:
        super().__init__(schema, count, memory, block)
        self._staging = HostRecords(schema, min(max(STAGING_BYTES // schema.record_size, 1), count))
        self._first_slot = self._staged = 0
        self.find_ragged_values = self._staging.find_ragged_values
        self._find_on_device = Recognizer(schema, self._packing, memory.device).pack

    def try_pack(self, rows: object, expected: int, slot: int, room: int) -> int:
        self.memory.check_not_capturing()  # A staged write launches nothing, so no graph would replay it.
        if count := self._find_on_device(rows, expected, slot, room):
            self.settle()
            self.memory.gather(self._packing, count, NO_SCRIPT, slot)
            return count
        room = min(room, self._make_room(slot))
        count = self._staging.try_pack(rows, expected, self._staged, room)
        self._staged += count
        return count

    def write(self, slot: int, rows: Rows) -> None:
        self.memory.check_not_capturing()
        if rows.packed or not isinstance(rows.columns[0], np.ndarray):
            self.settle()
            return super().write(slot, rows)
        done = 0
        while done < rows.size:
            count = min(rows.size - done, self._make_room(slot + done))
            self._staging.write(self._staged, rows.part(done, count))
            self._staged += count
            done += count

    def settle(self) -> None:
        if self._staged:
            self._copy(self._first_slot, self._staging.block.address, self._staged)
            self._staged = 0

    def _make_room(self, slot: int) -> int:
        """Lets staging go on at `slot`, and returns how many more rows it takes."""
        if self._staged == self._staging.count or slot != self._first_slot + self._staged:
            self.settle()
        self._first_slot = slot - self._staged
        return self._staging.count - self._staged
