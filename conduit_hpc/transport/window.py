"""RMA windows between owners. They use only what GPU-aware MPI libraries agree on: Get and Flush."""

import socket
from collections.abc import Iterator
from typing import Any

import numpy as np
from mpi4py import MPI

from conduit_hpc.limits import get_free_shm_bytes
from conduit_hpc.memory import HOST, Block
from conduit_hpc.memory.base import aligned
from conduit_hpc.memory.host import PAGE

MAX_TRANSFER = 1 << 30  # Open MPI refuses more than 2 GiB.
SHM_SHARE = 0.75  # of the free space that windows may take, since MPI's own buffers grow there too

_reserved_shm_bytes = 0  # by this node's windows, whose pages count as used only once they are touched


def parts_of(address: int, size: int) -> Iterator[tuple[int, Any]]:
    """Memory as buffers that one MPI call can take, each with its offset."""
    for done in range(0, size, MAX_TRANSFER):
        yield done, [MPI.buffer.fromaddress(address + done, min(size - done, MAX_TRANSFER)), MPI.BYTE]


def _reserve_shared_memory(comm: MPI.Intracomm, size: int) -> bool:
    """Collective. Return whether every node has space for `size` more bytes for each of its ranks."""
    global _reserved_shm_bytes
    hostname = socket.gethostname()
    node_bytes = sum(rank_size for host, rank_size in comm.allgather((hostname, size)) if host == hostname)
    if not comm.allreduce(_reserved_shm_bytes + node_bytes <= SHM_SHARE * get_free_shm_bytes(), MPI.LAND):
        return False
    _reserved_shm_bytes += node_bytes
    return True


class Window:
    """Making and freeing one are collective."""

    def __init__(self, window: MPI.Win, block: Block) -> None:
        self._window, self.block = window, block
        self._memory = block.owner
        self.bytes_fetched = 0
        self._starts = [0] * window.group_size
        window.Lock_all(MPI.MODE_NOCHECK)

    @classmethod
    def over(cls, comm: MPI.Intracomm, block: Block) -> "Window":
        """Exposes memory that exists, on the host or a device."""
        return cls(MPI.Win.Create(MPI.buffer.fromaddress(block.address, block.size), comm=comm), block)

    @classmethod
    def allocate(cls, comm: MPI.Intracomm, size: int) -> "Window":
        """New host memory, which owners on the same node read without its owner's help.

        MPI puts it in /dev/shm, where a page that does not fit raises SIGBUS. So if a node lacks the space,
        all owners expose private memory instead.
        """
        size = aligned(size, PAGE)
        if not _reserve_shared_memory(comm, size + PAGE):
            return cls.over(comm, HOST.allocate(size))
        window = MPI.Win.Allocate(size + PAGE, comm=comm)
        memory = np.asarray(window.tomemory()).view(np.uint8)
        start = -memory.ctypes.data % PAGE  # A GPU pins whole pages.
        self = cls(window, Block.of(memory[start : start + size]))
        self._starts = comm.allgather(start)
        return self

    def expose(self) -> None:
        """Makes this rank's stores so far visible to others' Gets."""
        self._window.Sync()

    def get(self, target: int, source: int, offset: int, size: int) -> None:
        """Starts copying bytes from `offset` in rank `source`'s block to the address `target`."""
        offset += self._starts[source]
        for done, part in parts_of(target, size):
            self._window.Get(part, source, (offset + done, len(part[0]), MPI.BYTE))
        self.bytes_fetched += size

    def flush(self, source: int) -> None:
        self._window.Flush(source)

    def free(self) -> None:
        del self.block  # unpins it, while it still exists
        self._window.Unlock_all()
        self._window.Free()
        del self._memory  # not before: MPI has it registered, and peers may have it mapped
