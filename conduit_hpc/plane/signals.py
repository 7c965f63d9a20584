"""Ties a process's life to its parent's, and turns SIGUSR1 and SIGTERM into a request to stop."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from conduit_hpc.fork import ForkGuard

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_asked = False
_earlier: dict[signal.Signals, Any] = {}  # the handlers that ours replace


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)


def on_stop(action: Callable[[], object] = lambda: None) -> None:
    """Runs `action` at either signal, or at once if one came while an earlier action was set."""

    fork_guard = ForkGuard()

    def handle(number: int, _: object) -> None:
        global _asked
        if not fork_guard.is_inherited:  # A signal to a child is not a request to stop the job.
            _asked = True
            action()

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGUSR1, handle)
        _earlier.setdefault(signal.SIGTERM, signal.signal(signal.SIGTERM, handle))
    if _asked:
        action()


def forget_stop() -> None:
    """SIGTERM ends the process again. A late SIGUSR1 still does not."""
    global _asked
    _asked = False
    if threading.current_thread() is threading.main_thread():
        while _earlier:
            number, handler = _earlier.popitem()
            signal.signal(number, handler or signal.SIG_DFL)


os.register_at_fork(after_in_child=forget_stop)  # Pools of environments end their workers with SIGTERM.
