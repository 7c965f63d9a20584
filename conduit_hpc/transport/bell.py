"""Wakes processes that sleep until something happens in shared memory."""

import ctypes
import platform
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.host import PAGE, address_of
from conduit_hpc.memory.shared import SharedFile, Word

_FUTEX = {"x86_64": 202, "aarch64": 98, "ppc64le": 221}[platform.machine()]
_WAIT, _WAKE, _EVERYONE = 0, 1, 2**31 - 1
_syscall = ctypes.CDLL(None).syscall
_syscall.argtypes = [ctypes.c_long] * 4 + [ctypes.c_void_p]


class Bell:
    """It only shortens sleeps, which all have a limit, so a ring lost in a race costs only time."""

    WORDS = 2

    def __init__(self, region: NDArray[np.uint8], index: int) -> None:
        self._rings, self._is_wanted = Word(region, index), Word(region, index + 1)
        self._address = address_of(region) + index * Word.SIZE

    def ring(self) -> None:
        if self._is_wanted.get():
            self._is_wanted.set(0)
            self._rings.set((self._rings.get() + 1) % 2**31)
            _syscall(_FUTEX, self._address, _WAKE, _EVERYONE, None)

    def listen(self) -> Callable[[float], None]:
        """A `sleep` that ends at any ring from now on. Check for what you wait for in between."""
        rings = self._rings.get()
        self._is_wanted.set(1)

        def sleep(seconds: float) -> None:
            limit = (ctypes.c_long * 2)(*divmod(int(seconds * 1e9), 10**9))
            _syscall(_FUTEX, self._address, _WAIT, rings, limit)

        return sleep


class SharedBell(Bell):
    """A bell in a file of its own. One process creates it, and others open it by its `path`."""

    def __init__(self, path: str | None = None) -> None:
        self._file = SharedFile(path)
        self.path = self._file.path
        super().__init__(self._file.map(PAGE), 0)
