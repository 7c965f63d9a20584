"""Storage beside the ring for data that only some rows have: ragged values and final observations."""

from collections import deque

import numpy as np

from conduit_hpc.memory import HOST, Block, Memory
from conduit_hpc.memory.base import aligned
from conduit_hpc.table.field import Array
from conduit_hpc.table.rows import address
from conduit_hpc.units import readable_size

ALIGNMENT = 16
MIN_CHUNK_BYTES = 64 << 10
MAX_CHUNK_BYTES = 64 << 20
UNCHECKED_BYTES = 1 << 20  # Querying the free host memory takes longer than allocating this much.


class ChunkAllocator:
    """Allocates in `memory` while that leaves `reserved_bytes` of a GPU free, and otherwise on the host."""

    def __init__(self, memory: Memory, reserved_bytes: int) -> None:
        self._memory = memory
        self._reserved_bytes = reserved_bytes

    def allocate(self, size: int) -> Block:
        if self._memory.on_device and self._memory.get_free_bytes() - size >= self._reserved_bytes:
            return self._memory.allocate(size)
        if size > UNCHECKED_BYTES and size > (free_bytes := HOST.available()):
            raise MemoryError(
                f"the table's ragged values and final observations need another {readable_size(size)} of "
                f"host memory, and {readable_size(free_bytes)} is free: lower the capacity"
            )
        return HOST.allocate(size)


class ChunkArena:
    """Bytes in chunks, which are reused in the order in which their rows are evicted.

    `until` is the sequence number after that of the last row that needs the bytes. `oldest` is that of the
    oldest row that is stored before the write, so a write that fails has overwritten nothing.
    """

    def __init__(self, allocator: ChunkAllocator, write_memory: Memory, gather_memory: Memory) -> None:
        self._allocator = allocator
        self._write_memory = write_memory
        self._gather_memory = gather_memory
        self._chunks: deque[tuple[Block, int]] = deque()  # each with its `until`
        self._used_bytes = 0  # of the newest chunk
        self.size = 0  # bytes, in all chunks

    def append(self, values: Array, until: int, oldest: int) -> int:
        """Copy in the bytes of `values`, and return their address in the gather's memory."""
        return self.append_span(address(values), values.nbytes, until, oldest, isinstance(values, np.ndarray))

    def append_span(self, source: int, size: int, until: int, oldest: int, from_host: bool = True) -> int:
        block, offset = self._take_span(size, until, oldest)
        memory = self._write_memory if block.on_device or not from_host else HOST
        if size:
            memory.copy(memory.reach(block) + offset, source, size)
        return self._gather_memory.reach(block) + offset

    def allocate_span(self, size: int, until: int, oldest: int) -> int:
        """Return the address of `size` uninitialized bytes in the gather's memory."""
        block, offset = self._take_span(size, until, oldest)
        return self._gather_memory.reach(block) + offset

    def reserve_bytes(self, size: int, oldest: int) -> None:
        """Ensure that `size` more bytes, with their alignment, can be appended without an allocation."""
        if not self._chunks or self._used_bytes + size > self._chunks[-1][0].size:
            self._open_chunk(size, oldest)

    def _take_span(self, size: int, until: int, oldest: int) -> tuple[Block, int]:
        self.reserve_bytes(size, oldest)
        block, offset = self._chunks[-1][0], self._used_bytes
        self._chunks[-1] = (block, until)
        self._used_bytes = aligned(offset + size, ALIGNMENT)
        return block, offset

    def _open_chunk(self, size: int, oldest: int) -> None:
        block = None
        while self._chunks and self._chunks[0][1] <= oldest:
            self._gather_memory.synchronize()
            free_block, _ = self._chunks.popleft()
            self.size -= free_block.size
            if block is None and free_block.size >= size:
                block = free_block
        if block is None:
            block = self._allocator.allocate(
                max(size, MIN_CHUNK_BYTES, min(self.size // 64, MAX_CHUNK_BYTES))
            )
            for memory in (self._write_memory, self._gather_memory):
                memory.reach(block)  # Pinning can fail, so it precedes the write.
        self._chunks.append((block, 0))
        self._used_bytes = 0
        self.size += block.size
