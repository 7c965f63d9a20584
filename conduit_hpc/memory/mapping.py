"""Maps files without keeping a descriptor. Python's `mmap` keeps a duplicate for each mapping."""

import ctypes
import mmap
import os
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.host import address_of

_MAP_FIXED = 0x10
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0)  # new in Python 3.13
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_mmap.restype = ctypes.c_void_p


def map_file(file: BinaryIO, size: int, *, copy_on_write: bool = False) -> NDArray[np.uint8]:
    """Map the first `size` bytes. The mapping keeps the file's `flock`, in forked children too.

    The file replaces the pages of an anonymous mapping, whose object unmaps the range with its last view.
    """
    array = np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
    flags = _MAP_FIXED | (mmap.MAP_PRIVATE if copy_on_write else mmap.MAP_SHARED)
    address = address_of(array)
    if _mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return array
