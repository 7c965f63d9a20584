"""Suite `job`: a launched job against the peers that prefetch or serve, and what an idle owner costs."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import yaml

from perf.contenders import OURS
from perf.options import Options
from perf.remote import Process, Remote, open_all, start_workers, take_turns
from perf.report import Comparison, Metric, console, number, show, show_comparisons, verdict
from perf.workloads import BLOCK, TARGETED, WORKLOADS, Workload, targets

METRICS = {
    "wait": [
        Metric("exposed wait, median µs", targets(5, 5, 5)),
        Metric("exposed wait, mean µs", targets(5, 5, 5), lambda timing: timing.mean_us),
    ],
    "sample": [Metric("batches a second", targets(20, 20, 3), lambda timing: 1e6 / timing.mean_us, True)],
    "extend": [
        Metric("rows ingested a second", targets(100, 30, 4), lambda t: BLOCK * 1e6 / t.mean_us, True)
    ],
}
PEERS = {"wait": ["reverb", "torchrl"], "sample": ["reverb"], "extend": ["reverb"]}
TURN = 4  # a job's turns are this much longer than a table's: its queues must reach a steady state
IDLE_TARGET = 5.0  # percent of a core


def run(options: Options) -> dict[str, Any]:
    comparisons = []
    if operations := options.pick_operations(METRICS):
        for workload in options.pick_workloads(TARGETED):
            comparisons += _compare(workload, operations, options)
    show_comparisons("Job: one actor, one owner, one learner", comparisons)

    idle = {}
    if options.pick_operations(["idle"]) and options.pick_contenders([OURS]):
        idle = {owners: _idle_shares(owners, 2 if options.quick else 5) for owners in (1, 2)}
    rows = [
        [str(n), number(max(s)), f"{IDLE_TARGET:g}", verdict(max(s) < IDLE_TARGET)] for n, s in idle.items()
    ]
    show("Idle owners: % of a core", ["owners", "busiest", "target", ""], rows)
    return {"comparisons": comparisons, "idle_percent": idle}


def _compare(workload: Workload, operations: list[str], options: Options) -> list[Comparison]:
    comparisons = []
    names = options.pick_contenders(dict.fromkeys(name for op in operations for name in PEERS[op]))
    with start_workers(names) as peers, ExitStack() as stack:
        open_all(peers, workload, prefetch=True)
        clients = stack.enter_context(start_job(workload)) if options.pick_contenders([OURS]) else None
        for operation in operations:
            console.log(f"job: {workload.name}, {operation}")
            workers = {name: peer for name, peer in peers.items() if name in PEERS[operation]}
            if clients:
                workers[OURS] = clients["actor" if operation == "extend" else "learner"]
            timings = take_turns(workers, operation, options.repeats, TURN * options.seconds)
            comparisons += [metric.compare(workload.name, timings) for metric in METRICS[operation]]
    return comparisons


@contextmanager
def start_job(
    workload: Workload, owners: int = 1, learner_device: str = "cpu", idle_actors: int = 0
) -> Iterator[dict[str, Remote]]:
    """Launch a job and fill its table. Its actor and its learner are workers, like any peer."""
    with ExitStack() as stack:
        process = Process("the job", stack)
        clients = {"actor": Remote(process), "learner": Remote(process)}
        job = {
            "output": str(process.folder / "output"),
            "actors": {"count": 1 + idle_actors, "run": "perf.ours:actor", "device": "cpu"},
            "learners": {"count": 1, "run": "perf.ours:learner", "device": learner_device},
            "owners": {"count": owners},
            "tables": {"replay": workload.table},
            "params": {role: client.address for role, client in clients.items()},
        }
        path = process.folder / "job.yaml"
        path.write_text(yaml.safe_dump(job, sort_keys=False))
        process.start([sys.executable, "-m", "conduit_hpc.launch", str(path)])
        clients["actor"].open(workload)
        clients["learner"].open(workload, fill=False)
        yield clients


def _idle_shares(count: int, seconds: float) -> list[float]:
    """Each owner's percentage of a core, with prefetch started and neither client asking for anything."""
    console.log(f"job: idle, {count} owners")
    with start_job(WORKLOADS["small"], count) as clients:
        clients["learner"].call("measure", operation="sample", seconds=0.05)
        pids = [client.call("pid") for client in clients.values()]
        ranks = psutil.Process(psutil.Process(pids[0]).ppid()).children()
        owners = [rank for rank in ranks if rank.pid not in pids]
        if len(owners) != count:
            raise RuntimeError(f"expected {count} owners beside the clients, found {owners}")
        time.sleep(0.5)  # the owners top up the learner's slots
        for owner in owners:
            owner.cpu_percent()  # starts the interval
        time.sleep(seconds)
        return [owner.cpu_percent() for owner in owners]
