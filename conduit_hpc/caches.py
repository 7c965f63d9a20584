"""Cache directories for libraries whose defaults are not writable, as in a read-only container image."""

import os
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path


def make_private_directory(name: str) -> Path | None:
    """Return a temporary directory that persists between processes, or None if it cannot be private.

    Caches hold code that is later run, so a directory that another user has prepared must not be used.
    """
    with suppress(OSError):
        root = Path(tempfile.gettempdir(), f"conduit_hpc-{os.geteuid()}")
        root.mkdir(mode=0o700, exist_ok=True)
        status = root.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            (root / name).mkdir(mode=0o700, exist_ok=True)
            return root / name
    return None


def _is_writable(directory: str) -> bool:
    try:
        os.makedirs(directory := os.path.expanduser(directory), exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"\0")  # A full file system may still create an empty file.
    except OSError:
        return False
    return True


def _redirect_cache(variable: str, default_directories: list[str], name: str) -> bool:
    """Return whether the cache is writable, if necessary after setting `variable` to a private directory."""
    if all(map(_is_writable, [os.environ[variable]] if os.environ.get(variable) else default_directories)):
        return True
    if (directory := make_private_directory(name)) and _is_writable(str(directory)):
        os.environ[variable] = str(directory)
        return True
    return False


@cache
def configure_cupy_cache() -> None:
    """Call it before CuPy compiles a kernel."""
    if not _redirect_cache("CUPY_CACHE_DIR", ["~/.cupy/kernel_cache"], "cupy"):
        os.environ["CUPY_CACHE_IN_MEMORY"] = "1"


def configure_matplotlib_cache() -> None:
    """Call it before matplotlib is imported, which would warn and rebuild its font cache every time."""
    roots = [os.environ.get("XDG_CONFIG_HOME") or "~/.config", os.environ.get("XDG_CACHE_HOME") or "~/.cache"]
    _redirect_cache("MPLCONFIGDIR", [f"{root}/matplotlib" for root in roots], "matplotlib")
