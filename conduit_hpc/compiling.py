"""Compiles Numba kernels, with a cache wherever one can be written."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numba
from numba.core import event

from conduit_hpc.caches import make_private_directory

logger = logging.getLogger("conduit_hpc")


class _CompilationNotice(event.Listener):
    """Numba triggers the event only for a kernel that is not in the cache."""

    is_pending = True

    def on_start(self, _: object) -> None:
        if self.is_pending:
            self.is_pending = False
            logger.warning("Compiling conduit_hpc's kernels, which takes up to a minute at the first start.")

    def on_end(self, _: object) -> None:
        pass


notice = _CompilationNotice()


@contextmanager
def _use_cache_directory(directory: str) -> Iterator[None]:
    """The setting is global, and the caller's own kernels must not see it."""
    previous_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = directory
    try:
        yield
    finally:
        numba.config.CACHE_DIR = previous_directory


def compile_function(decorator: Callable[..., Any], function: Any) -> Any:
    """Return `decorator(cache=...)(function)`, where `decorator` is Numba's, with a fixed signature.

    Numba raises RuntimeError if none of its directories is writable, and OSError if the chosen one is full.
    """
    with event.install_listener("numba:compile", notice):
        with suppress(OSError, RuntimeError):
            return decorator(cache=True)(function)
        if directory := make_private_directory("numba"):
            with suppress(OSError, RuntimeError), _use_cache_directory(str(directory)):
                return decorator(cache=True)(function)
        return decorator(cache=False)(function)
