"""Keeps in-process tables consistent across `fork`."""

import itertools
import os
import threading
import weakref
from typing import Protocol

from conduit_hpc.locks import InterruptSafeLock


class InheritedTable(Protocol):
    _lock: InterruptSafeLock

    def _reset_in_child(self, fork_count: int) -> None:
        """`fork_count` differs for each child of one parent."""


class _ForkState(threading.local):
    """Two threads may fork at once, so each has its own list."""

    def __init__(self) -> None:
        self.locked_tables: list[InheritedTable] = []
        self.fork_count = 0


_tables: weakref.WeakValueDictionary[int, InheritedTable] = weakref.WeakValueDictionary()
_state = _ForkState()
_fork_counter = itertools.count(1)


def register_table(table: InheritedTable) -> None:
    _tables[id(table)] = table


def _lock_tables() -> None:
    """A child must not inherit a table in the middle of another thread's call."""
    _state.fork_count = next(_fork_counter)
    for _, table in sorted(_tables.copy().items()):  # One order for all threads prevents a deadlock.
        table._lock.acquire()
        _state.locked_tables.append(table)


def _unlock_tables() -> None:
    while _state.locked_tables:
        _state.locked_tables.pop()._lock.release()


def _reset_tables_in_child() -> None:
    for table in _state.locked_tables:
        table._reset_in_child(_state.fork_count)
    _unlock_tables()


os.register_at_fork(
    before=_lock_tables, after_in_parent=_unlock_tables, after_in_child=_reset_tables_in_child
)
