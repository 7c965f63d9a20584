"""The harness's side of a worker: start it, call it, and let workers take turns."""

import json
import os
import socket
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from perf import ROOT
from perf.contenders import CONTENDERS
from perf.timing import Timing
from perf.workloads import Workload

REPLY_SECONDS = 300
EXIT_SECONDS = 20
# Every contender's malloc keeps what it frees. Otherwise peers that allocate each batch afresh pay
# for page faults, or not, by the luck of their heap's history.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


class Process:
    """A command, and a private folder for its log and for the sockets that its workers connect to."""

    def __init__(self, name: str, stack: ExitStack) -> None:
        self.name = name
        self.stack = stack
        self.folder = Path(stack.enter_context(TemporaryDirectory(prefix="perf-")))
        self.remotes: list[Remote] = []

    def start(self, command: Sequence[str]) -> None:
        with (self.folder / "log").open("w") as log:
            self.child = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**ALLOCATOR, **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.stack.callback(self._stop)

    def failure(self, what: str) -> RuntimeError:
        self._stop()  # lets it finish its traceback
        return RuntimeError(f"{self.name} {what}. Its output:\n{(self.folder / 'log').read_text()[-6000:]}")

    def _stop(self) -> None:
        for remote in self.remotes:
            remote.hang_up()
        try:
            self.child.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.child.kill()
            self.child.wait()


class Remote:
    """A worker in `process`, which is to connect to `address`."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.address = str(process.folder / f"socket{len(process.remotes)}")
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(self.address)
        self.listener.listen()
        self.listener.settimeout(1)
        process.remotes.append(self)

    @cached_property
    def connection(self) -> socket.socket:
        for _ in range(REPLY_SECONDS):
            if self.process.child.poll() is not None:
                break
            with suppress(TimeoutError):
                connection, _ = self.listener.accept()
                connection.settimeout(REPLY_SECONDS)
                return connection
        raise self.process.failure("did not start")

    def call(self, method: str, **arguments: Any) -> Any:
        try:
            self.connection.sendall(f"{json.dumps([method, arguments])}\n".encode())
            with self.connection.makefile() as replies:
                return json.loads(replies.readline())
        except (OSError, json.JSONDecodeError):
            raise self.process.failure(f"gave no answer to {method} {arguments}") from None

    def open(self, workload: Workload, **settings: Any) -> int | None:
        """Give the worker a new buffer. Returns its capacity, or None if it has no such buffer."""
        return self.call("open", workload=asdict(workload), **settings)

    def hang_up(self) -> None:
        self.listener.close()
        if "connection" in vars(self):
            self.connection.close()


@contextmanager
def start_workers(names: Sequence[str], kind: str | None = None) -> Iterator[dict[str, Remote]]:
    """One fresh process for each contender. `kind` names another class of its module."""
    with ExitStack() as stack:
        workers = {}
        for name in names:
            contender, process = CONTENDERS[name], Process(name, stack)
            workers[name] = Remote(process)
            buffer = f"{contender.buffer.partition(':')[0]}:{kind}" if kind else contender.buffer
            process.start([*contender.python(), "-m", "perf.worker", buffer, workers[name].address])
        yield workers


def open_all(workers: dict[str, Remote], workload: Workload, **settings: Any) -> dict[str, int]:
    """Fill a new buffer in every worker at once. Returns the capacities of those that have one."""
    with ThreadPoolExecutor() as pool:
        capacities = pool.map(lambda worker: worker.open(workload, **settings), workers.values())
    return {name: capacity for name, capacity in zip(workers, capacities, strict=True) if capacity}


def take_turns(
    workers: dict[str, Remote], operation: str, repeats: int, seconds: float
) -> dict[str, list[Timing]]:
    """Time one worker at a time, round after round, so that the machine's drift hits all alike."""
    names = list(workers)
    timings: dict[str, list[Timing]] = {}
    for _ in range(repeats):
        for name in names:
            if timing := workers[name].call("measure", operation=operation, seconds=seconds):
                timings.setdefault(name, []).append(Timing(**timing))
        names.reverse()  # nobody always follows the same neighbour
    return timings
