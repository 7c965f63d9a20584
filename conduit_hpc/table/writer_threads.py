"""Decides whether another thread may still write to an in-process queue, so that a loop over it can end."""

import threading
import weakref

from conduit_hpc.table.waiting import logger

# A thread that was started after the table was created gets this long for its first write.
FIRST_WRITE_TIMEOUT_SECONDS = 1.0


def list_other_threads() -> list[threading.Thread]:
    current_thread = threading.current_thread()
    return [thread for thread in threading.enumerate() if thread is not current_thread and thread.is_alive()]


class _ThreadState(threading.local):
    has_written = False


class WriterThreads:
    """Threads that never write, such as Jupyter's or a progress bar's, must not keep a loop waiting."""

    def __init__(self) -> None:
        self._state = _ThreadState()
        self._writers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._unrelated_threads = weakref.WeakSet(threading.enumerate())
        self._ignored_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # by a loop that ended
        self._has_had_writer = False

    def mark_loaded(self) -> None:
        """Rows from a file count as the first write."""
        self._has_had_writer = True

    def add_current_thread(self) -> None:
        if not self._state.has_written:
            thread = threading.current_thread()
            self._writers.add(thread)
            self._has_had_writer = self._state.has_written = True
            if thread in self._ignored_threads:
                logger.warning(
                    "conduit: a loop over this table ended before the first write of thread '%s', and "
                    "missed its rows: start the loop after that write, or call sample(), which keeps waiting",
                    thread.name,
                )

    def may_write_again(self, waited_seconds: float) -> bool:
        """Before the table's first write, any other thread may be its producer."""
        threads = list_other_threads()
        if any(thread in self._writers or not self._has_had_writer for thread in threads):
            return True
        if waited_seconds >= FIRST_WRITE_TIMEOUT_SECONDS:
            self._unrelated_threads.update(threads)
        if any(thread not in self._unrelated_threads for thread in threads):
            return True
        self._ignored_threads.update(threads)
        return False
