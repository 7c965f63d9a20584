"""Locking and commit helpers that tolerate an exception at any point, such as KeyboardInterrupt.

`with lock:` is not enough. A signal handler can raise after the lock is acquired and before the statement's
cleanup is in force, and the lock then stays held.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

Result = TypeVar("Result")

# Enough for repeated interrupts. An error that persists, such as a lost GPU, must not loop indefinitely.
MAX_RETRIES = 8


class InterruptSafeLock:
    """A lock that no exception leaves held. A thread that already holds it gets RuntimeError.

    It wraps an RLock because that records its owner, so cleanup can tell whether `acquire` took effect.
    """

    def __init__(self) -> None:
        self._lock = cast(Any, threading.RLock())
        self.acquire: Callable[..., bool] = self._lock.acquire
        self.release: Callable[[], None] = self._lock.release
        self.is_owned: Callable[[], bool] = self._lock._is_owned  # which threading.Condition also relies on

    def create_condition(self) -> threading.Condition:
        return threading.Condition(self._lock)

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`, called with the lock held."""
        if self.is_owned():
            raise RuntimeError(
                "reentrant call: this thread is already inside a call on the same object. "
                "A signal handler or a queue's transform must not call it"
            )
        try:
            try:
                self.acquire()
                return function(*arguments)
            finally:
                if self.is_owned():
                    self.release()
        except BaseException:
            if self.is_owned():  # The exception was raised inside the `finally` clause.
                self.release()
            raise


def retry_action(action: Callable[..., object], *arguments: Any) -> None:
    """Call an idempotent `action` until it returns. The caller is handling an exception, and reraises it."""
    for _ in range(MAX_RETRIES):
        with suppress(BaseException):
            action(*arguments)
            return


def run_to_completion(action: Callable[..., Result], *arguments: Any) -> Result:
    """Return `action(*arguments)`. If it raises, call it again, and then reraise the first exception.

    `action` must be idempotent: a second call finishes whatever the first one left undone.
    """
    try:
        return action(*arguments)
    except BaseException:
        retry_action(action, *arguments)
        raise


def run_with_cleanup(action: Callable[[], Result], cleanup: Callable[[], object]) -> Result:
    """Like try and finally, but an exception inside the idempotent `cleanup` does not skip it."""
    try:
        try:
            return action()
        finally:
            cleanup()
    except BaseException:
        retry_action(cleanup)
        raise
