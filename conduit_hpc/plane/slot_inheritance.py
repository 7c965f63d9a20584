"""Gives a forked child private copies of the host batches that it inherits.

They lie in slots that are shared with the owner, which refills them once the parent drops its batches.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.locks import InterruptSafeLock
from conduit_hpc.memory.host import address_of

_MAP_FIXED = 0x10
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_mmap.restype = ctypes.c_void_p


class SlotHolder(Protocol):
    _lock: InterruptSafeLock

    def _prepare_fork(self) -> Callable[[], None]:
        """Called with the lock held. The result is called in the child."""


class _ForkState(threading.local):
    def __init__(self) -> None:
        self.held_locks = ExitStack()
        self.child_actions: list[Callable[[], None]] = []


_holders: weakref.WeakValueDictionary[int, SlotHolder] = weakref.WeakValueDictionary()
_state = _ForkState()


def register_slot_holder(holder: SlotHolder) -> None:
    _holders[id(holder)] = holder


def remap_privately(pages: NDArray[np.uint8]) -> None:
    """Replace these pages by zeroed ones that no other process shares."""
    address = address_of(pages)
    flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    if _mmap(address, len(pages), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _prepare_holders() -> None:
    """The locks keep other threads from taking batches between the copy and the fork."""
    for _, holder in sorted(_holders.copy().items()):
        holder._lock.acquire()
        _state.held_locks.callback(holder._lock.release)
        _state.child_actions.append(holder._prepare_fork())


def _finish_fork() -> None:
    _state.child_actions.clear()
    _state.held_locks.close()


def _detach_slots_in_child() -> None:
    for detach_slots in _state.child_actions:
        detach_slots()
    _holders.clear()  # Their slots are private now.
    _finish_fork()


os.register_at_fork(
    before=_prepare_holders, after_in_parent=_finish_fork, after_in_child=_detach_slots_in_child
)
