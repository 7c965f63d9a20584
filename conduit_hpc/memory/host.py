"""Host memory."""

import ctypes
import mmap
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from conduit_hpc.memory import host_gather
from conduit_hpc.memory.base import Block, aligned, copy_of

PAGE = mmap.PAGESIZE
_PIECE = 16 << 10
_MADV_POPULATE_WRITE, _POPULATED_BYTES = 23, 2 << 20
_madvise = ctypes.CDLL(None).madvise
_CGROUP_FILES = {  # by controller: the limit, and the statistics that count against it
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_DATA_POINTER = object.__basicsize__  # NumPy's ABI puts it right after the object header.
_word_at = ctypes.c_size_t.from_address


def address_of(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, several times faster."""
    return _word_at(id(array) + _DATA_POINTER).value


def empty(size: int, alignment: int = 64) -> NDArray[np.uint8]:
    """Aligned bytes. NumPy asks the kernel for huge pages when there are many."""
    spare = np.empty(size + alignment, np.uint8)
    start = -address_of(spare) % alignment
    return spare[start : start + size]


def populate(pages: NDArray[np.uint8]) -> None:
    """Has a thread fault them in, last first. That changes no byte, and before Linux 5.14 does nothing."""

    def advise() -> None:
        for start in reversed(range(0, len(pages), _POPULATED_BYTES)):  # in parts, since it locks out mmap
            part = pages[start : start + _POPULATED_BYTES]
            _madvise(ctypes.c_void_p(address_of(part)), ctypes.c_size_t(len(part)), _MADV_POPULATE_WRITE)

    if len(pages) > _POPULATED_BYTES:
        threading.Thread(target=advise, daemon=True).start()


def _left_in_cgroups() -> Iterator[int]:
    """What this process's cgroup and its ancestors may still take, as Slurm and containers limit them."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        path = Path(group.lstrip("/"))
        for folder in (path, *path.parents) if controller in _CGROUP_FILES else ():
            name, keys = _CGROUP_FILES[controller]
            file = Path("/sys/fs/cgroup", controller, folder, name)
            if file.exists() and (limit := file.read_text().strip()) != "max":
                # Cached files count as used too, but give way.
                stats = dict(map(str.split, file.with_name("memory.stat").read_text().splitlines()))
                yield int(limit) - sum(int(stats.get(key, 0)) for key in keys)


def _slurm_limit() -> Iterator[int]:
    """Some sites enforce it without cgroups. 0 stands for the whole node."""
    each_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    if mebibytes := int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or each_cpu:
        yield mebibytes << 20


class HostMemory:
    device = torch.device("cpu")
    on_device = False
    gather = staticmethod(host_gather.gather)
    move = staticmethod(host_gather.move)

    def available(self) -> int:
        return min([psutil.virtual_memory().available, *_left_in_cgroups(), *_slurm_limit()])

    get_free_bytes = available

    def check_not_capturing(self) -> None:
        """The host has no graphs."""

    def allocate(self, size: int) -> Block:
        # Whole pages, because a GPU pins whole pages and refuses to pin one twice.
        return Block.of(empty(aligned(max(size, 1), PAGE), PAGE))

    def reach(self, block: Block) -> int:
        return block.address

    def tensor(self, block: Block) -> torch.Tensor:
        return torch.from_numpy(block.owner)

    def copy(self, target: int, source: int, size: int) -> None:
        pieces = size // _PIECE if size >= host_gather.THREAD_BYTES else 0
        if pieces:
            self.gather(np.array([copy_of(_PIECE, source, _PIECE, target)]), pieces)
        done = pieces * _PIECE
        ctypes.memmove(target + done, source + done, size - done)

    def synchronize(self) -> None:
        pass


HOST = HostMemory()
