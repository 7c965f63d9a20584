"""Runs output on daemon threads, so that a stalled file system or terminal blocks no caller."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

Item = TypeVar("Item", str, bytes)
Result = TypeVar("Result")

FLUSH_INTERVAL_SECONDS = 0.1
MAX_QUEUED_SIZE = 16 << 20


class BackgroundWriter(Generic[Item]):
    """A bounded queue, and a thread that calls `write_items` at its start and then at a fixed interval.

    The interval spares `submit` a wake-up. `write_items` must not raise.
    """

    def __init__(self, write_items: Callable[[list[Item]], None]) -> None:
        self._write_items: Callable[[list[Item]], None] = write_items
        self._items: list[Item] = []
        self._queued_size = 0
        self._lock = threading.Lock()
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="conduit output", daemon=True)
        self._thread.start()

    def submit(self, item: Item) -> bool:
        """Return False, and drop `item`, if the queue is full."""
        with self._lock:
            if self._queued_size >= MAX_QUEUED_SIZE:
                return False
            self._items.append(item)
            self._queued_size += len(item)
        return True

    def close(self, timeout: float) -> bool:
        """Return whether the remaining items were written within `timeout` seconds."""
        self._is_closing.set()
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        self._write_items([])
        is_closing = False
        while not is_closing:
            is_closing = self._is_closing.wait(FLUSH_INTERVAL_SECONDS)
            with self._lock:
                items = self._items
                self._items = []
                self._queued_size = 0
            self._write_items(items)


def call_with_timeout(function: Callable[[], Result], timeout: float) -> Result:
    """Raise TimeoutError after `timeout` seconds. An executor's thread would then block the exit."""
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, name="conduit output", daemon=True).start()
    if wait([future], timeout).not_done:
        raise TimeoutError(f"the file system has not responded for {timeout:g} s")
    return future.result()
