"""Host memory shared between processes of one user on one node.

It is an anonymous file, so it goes with the last process that holds it, however that ends. Others open
it through /proc, which the kernel allows to the creator's own user alone.
"""

import fcntl
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memfd import anonymous_file
from conduit_hpc.memory import native
from conduit_hpc.memory.base import aligned
from conduit_hpc.memory.host import PAGE, address_of
from conduit_hpc.memory.mapping import map_file
from conduit_hpc.memory.native import kernel


class SharedFile:
    def __init__(self, path: str | None = None) -> None:
        """Creates a file, or opens the one whose creator has this `path`."""
        descriptor = anonymous_file() if path is None else os.open(path, os.O_RDWR)
        self.file: BinaryIO = os.fdopen(descriptor, "r+b", buffering=0)
        self.path = path or f"/proc/{os.getpid()}/fd/{descriptor}"

    def claim(self) -> bool:
        """Locks it for this opener alone, unless anybody else has a lock on it."""
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        fcntl.flock(self.file, fcntl.LOCK_UN)

    def map(self, size: int) -> NDArray[np.uint8]:
        """The first `size` bytes. The file grows to hold them, with zeros."""
        if os.fstat(self.file.fileno()).st_size < size:
            self.file.truncate(size)
        return map_file(self.file, size)

    def carve(self, sizes: Sequence[int]) -> list[NDArray[np.uint8]]:
        """Consecutive regions of at least these sizes, each made of whole pages."""
        ends = np.cumsum([aligned(max(size, 1), PAGE) for size in sizes])
        return np.split(self.map(int(ends[-1])), ends[:-1])


@kernel("int64(int64)")
def _acquire(address: int) -> int:
    return native.load_acquire(address)


@kernel("void(int64, int64)")
def _release(address: int, value: int) -> None:
    native.store_release(address, value)


class Word:
    """A shared counter with one writer. Whoever gets a value sees all that was done before it was set."""

    SIZE = 64  # a cache line of its own

    def __init__(self, region: NDArray[np.uint8], index: int) -> None:
        self._region = region
        self.address = address = address_of(region) + index * self.SIZE
        self.get: Callable[[], int] = partial(native.direct(_acquire), address)
        self.set: Callable[[int], None] = partial(native.direct(_release), address)


def words(region: NDArray[np.uint8], count: int) -> list[Word]:
    return [Word(region, index) for index in range(count)]
