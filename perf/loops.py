"""Training loops whose compute is a stand-in, so that the rest of their time is the experience path's.

A step on a GPU is a sleep, and one on a CPU is a fixed amount of spinning. Every arm is a job of its own,
and they take turns.
"""

import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import numpy as np

from perf.remote import Process, Remote
from perf.workloads import WORKLOADS, Workload

TWO_NODES = {  # MPICH then treats the machine as two nodes joined by TCP.
    "MPIR_CVAR_NUM_CLIQUES": "2",
    "MPIR_CVAR_CLIQUES_BY_BLOCK": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
}


@dataclass(frozen=True)
class Loop:
    name: str
    rows: str  # a workload
    capacity: int
    batch_size: int
    step: float  # a learner's, in seconds
    act: float  # an actor's
    envs: int = 8  # rows for each of an actor's steps
    sampler: str = "uniform"
    epochs: int = 0  # With any, it is on-policy and synchronous.
    on_cpu: bool = False

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.rows]

    @property
    def table(self) -> dict[str, Any]:
        fields = self.workload.spec | {"spent": {"dtype": "float64"}}
        sampler = {"kind": "epochs", "n": self.epochs} if self.epochs else self.sampler
        return {
            "capacity": self.capacity,
            "batch_size": self.batch_size,
            "sampler": sampler,
            "fields": fields,
        }

    def compute(self, seconds: float) -> float:
        """Returns the time that it took."""
        start = time.perf_counter()
        if self.on_cpu:
            end = time.thread_time() + seconds
            while time.thread_time() < end:
                pass
        else:
            time.sleep(seconds)
        return time.perf_counter() - start


LOOPS = {
    loop.name: loop
    for loop in (
        Loop("small", "small", 100_000, 256, 0.001, 0.001),
        Loop("medium, prioritized", "medium", 20_000, 256, 0.004, 0.002, sampler="prioritized"),
        Loop("wide", "wide", 2048, 256, 0.04, 0.02),
        Loop("atari, on CPUs", "atari", 4096, 64, 0.01, 0.005, on_cpu=True),
        Loop("on-policy medium", "medium", 4096, 256, 0.002, 0.001, envs=64, epochs=4),
        Loop("on-policy Open X", "openx", 512, 64, 0.01, 0.005, epochs=4),
        Loop("mixed, on CPUs", "mixed", 50_000, 1000, 0.0005, 0.0005, envs=3, on_cpu=True),
        # Nothing in the scheduler was chosen with these in view.
        Loop("medium, on CPUs", "medium", 30_000, 100, 0.02, 0.003, envs=17, on_cpu=True),
        Loop("on-policy atari", "atari", 960, 120, 0.006, 0.002, envs=24, epochs=3),
        Loop("atari, owner-bound", "atari", 4096, 300, 0.0004, 0.01),
    )
}


def actor(plane: Any) -> None:
    loop, table, weights = Loop(**plane.params["loop"]), plane.table("rows"), {}
    rows = loop.workload.rows(loop.envs) | {"spent": np.zeros(loop.envs)}
    for _ in range(0 if loop.epochs else loop.capacity // loop.envs + 1):
        table.extend(rows)
    version = 0
    while (version := plane.pull_weights(weights, min_version=version + 1)) and plane.running:
        written = 0
        while written < loop.capacity if loop.epochs else time.time() < weights["until"]:
            rows["spent"][:] = loop.compute(loop.act) / loop.envs
            table.extend(rows)
            written += loop.envs


class Learner:
    def __init__(self, plane: Any) -> None:
        self.plane, self.loop, self.table = plane, Loop(**plane.params["loop"]), plane.table("rows")

    def ready(self) -> None:
        while not self.loop.epochs and len(self.table) < 0.9 * self.loop.capacity:
            time.sleep(0.05)

    def turn(self, seconds: float, scale: float = 1, before: float = 1, settle: int = 0) -> dict[str, float]:
        """Steps take `scale` times the usual. 300 of `before` times it, and then `settle`, are not timed."""
        loop = self.loop
        if loop.epochs:
            return self._summary([self._generation() for _ in range(3)][1:])
        lead = [before] * (300 * (before != scale)) + [scale] * (settle or max(int(0.15 / loop.step), 16))
        self._push(1.3 * loop.step * sum(lead) + 1.2 * seconds)
        for its in lead:
            self._step(its)
        steps, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end or len(steps) % 24:  # whole bursts
            steps.append(self._step(scale))
        time.sleep(max(self._until - time.time(), 0))
        return self._summary(steps)

    def _push(self, seconds: float) -> None:
        import torch

        self._until = time.time() + seconds
        self.plane.push_weights({"until": torch.tensor(self._until, dtype=torch.float64)})

    def _step(self, scale: float) -> tuple[float, float]:
        """Its whole time, and the exposed part."""
        start = time.perf_counter()
        self.batch = self.table.sample()
        exposed = time.perf_counter() - start
        self.loop.compute(scale * self.loop.step)
        if self.loop.sampler == "prioritized":
            before = time.perf_counter()
            self.table.update_priorities(self.batch.ids, self.batch["spent"])
            exposed += time.perf_counter() - before
        return time.perf_counter() - start, exposed

    def _generation(self) -> tuple[float, float]:
        """Its whole time, and what is neither the rollout's compute nor the update's."""
        start, computed = time.perf_counter(), 0.0
        self._push(0)
        for batch in self.table:
            before = time.perf_counter()
            rollout = batch["spent"].sum().item() / self.loop.epochs
            self.loop.compute(self.loop.step)
            computed += time.perf_counter() - before + rollout
        return (whole := time.perf_counter() - start), whole - computed

    @staticmethod
    def _summary(steps: list[tuple[float, float]]) -> dict[str, float]:
        whole, exposed = zip(*steps, strict=True)
        return {
            "iteration": sum(whole) / len(steps),
            "exposed": sum(exposed) / len(steps),
            "median": median(exposed),
        }


def learner(plane: Any) -> None:
    server = Learner(plane)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(plane.params["address"])
        for line in connection.makefile():
            method, arguments = json.loads(line)
            connection.sendall(f"{json.dumps(getattr(server, method)(**arguments))}\n".encode())


@contextmanager
def start_arms(loop: Loop, arms: dict[str, dict[str, Any]], nodes: int = 1) -> Iterator[dict[str, Remote]]:
    """A job for each arm, with its keys of the job file. Of two nodes, each has one client."""
    with ExitStack() as stack:
        learners = {}
        for arm, settings in arms.items():
            process = Process(f"{loop.name}, {arm}", stack)
            learners[arm] = Remote(process)
            job = {
                "output": str(process.folder / "output"),
                "actors": {"run": f"{__name__}:actor"},
                "learners": {"run": f"{__name__}:learner", "device": "cpu"},
                "owners": {"count": nodes},
                "tables": {"rows": loop.table},
                "params": {"loop": asdict(loop), "address": learners[arm].address},
            }
            (process.folder / "job.yaml").write_text(json.dumps(job | settings))
            variables = [f"{name}={value}" for name, value in TWO_NODES.items() if nodes > 1]
            process.start(
                [
                    "env",
                    *variables,
                    sys.executable,
                    "-m",
                    "conduit_hpc.launch",
                    os.fspath(process.folder / "job.yaml"),
                ]
            )
            if nodes > 1:  # Its placer probes the links, which others must leave alone.
                learners[arm].call("ready")
        for remote in learners.values():
            remote.call("ready")
        yield learners
        for remote in learners.values():
            remote.hang_up()


def take_turns(learners: dict[str, Remote], repeats: int, **turn: float) -> dict[str, dict[str, list[float]]]:
    """Seconds by arm and figure, for each repeat."""
    figures: dict[str, dict[str, list[float]]] = {arm: {} for arm in learners}
    for repeat in range(repeats):
        for arm in list(learners)[:: -1 if repeat % 2 else 1]:
            for figure, seconds in learners[arm].call("turn", **turn).items():
                figures[arm].setdefault(figure, []).append(seconds)
    return figures
