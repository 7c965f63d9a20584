"""Notices a rank that has died without a word, and a link that has been cut. MPI would wait for ever."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

INTERVAL_SECONDS = 1.0


class Watch:
    def __init__(self, neighbours: Mapping[str, int]) -> None:
        """`neighbours` are the process ids of this node's ranks, by name."""
        self._neighbours = neighbours
        self._checked = time.monotonic()

    def check(self) -> None:
        if time.monotonic() - self._checked > INTERVAL_SECONDS:
            self._checked = time.monotonic()
            for name, pid in self._neighbours.items():
                if not psutil.pid_exists(pid):
                    raise RuntimeError(f"{name} (process {pid}) has died")

    def end_node(self) -> None:
        for pid in set(self._neighbours.values()) - {os.getpid()}:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        os._exit(1)


class Watchdog:
    """A thread, since an owner may be inside an MPI call that never returns. Neither would MPI_Abort."""

    def __init__(self, name: str, timeout: float, watch: Watch) -> None:
        self._name, self._timeout, self._watch = name, timeout, watch
        self._silent = 0.0  # counted in naps, so that a job that is suspended for a while goes on

    def feed(self) -> None:
        self._silent = 0

    @contextmanager
    def guarding(self, is_needed: bool) -> Iterator[None]:
        done = threading.Event()
        if is_needed:
            threading.Thread(target=self._guard, args=(done,), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _guard(self, done: threading.Event) -> None:
        while not done.wait(INTERVAL_SECONDS):
            self._silent += INTERVAL_SECONDS
            if self._silent > self._timeout:
                message = (
                    f"conduit: {self._name} has not heard from all other owners for {self._timeout:g} s, "
                    "so a link or a node is down, which ends the job. "
                    "If they are only slow, raise owners.timeout\n"
                )
                os.write(2, message.encode())
                time.sleep(0.2)  # Launchers drop output that is still on its way.
                self._watch.end_node()
