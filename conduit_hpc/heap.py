"""Keeps the garbage collector away from what imports make."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """What large libraries make stays for good, and looking through it is a quarter of a start or an exit."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if "triton" in sys.modules:  # At exit, it reports its frozen objects as leaks.
            atexit.register(gc.unfreeze)
        if collects:
            gc.enable()
