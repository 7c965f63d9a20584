"""Detects the use of an object in a forked child. No other module checks the process."""

import os
import weakref


class ForkGuard:
    """Belongs to one table or plane. `is_inherited` is true in every process but the one that created it.

    A fork handler sets the flag, so that a check costs an attribute lookup instead of a system call.
    """

    def __init__(self) -> None:
        self.is_inherited = False
        _guards.add(self)

    def check_process(self, operation: str) -> None:
        """Raise RuntimeError in a forked child. `operation` completes "a forked child cannot ..."."""
        if self.is_inherited:
            raise RuntimeError(
                f"a forked child (pid {os.getpid()}) cannot {operation} that it inherited: make the call in "
                "the process that created it. Wrap a vector environment in Record, not its workers"
            )


_guards: weakref.WeakSet[ForkGuard] = weakref.WeakSet()


def _mark_guards_inherited() -> None:
    for guard in _guards:
        guard.is_inherited = True


os.register_at_fork(after_in_child=_mark_guards_inherited)
