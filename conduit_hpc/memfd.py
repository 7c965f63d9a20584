"""Files in memory with no name, which only their creator's user can open."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def anonymous_file() -> int:
    """Its descriptor. Conda's Pythons are built without `os.memfd_create`."""
    if (descriptor := _libc.memfd_create(b"conduit", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.fchmod(descriptor, 0o600)
    return descriptor
