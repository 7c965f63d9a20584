"""Suite `growth`: what ten times the capacity, fields or ranks cost, against what the job needs."""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import psutil

from perf import job, memory
from perf.buffer import Setup
from perf.contenders import OURS
from perf.options import Options
from perf.remote import open_all, start_workers, take_turns
from perf.report import console, number, show, spread, verdict
from perf.workloads import WORKLOADS, Workload

Line = tuple[str, list[float], list[float], float]  # a figure, its values at both sizes, the growth allowed
SMALL = WORKLOADS["small"]
CALL = 3  # the growth allowed to a call that moves the same bytes, but misses more caches


def _columns(count: int) -> Workload:
    return Workload(f"{count} fields", 200_000, {f"field{n}": ((4,), "float32") for n in range(count)})


def _tables(name: str, sizes: list[Workload], allowed: float, options: Options) -> Iterator[Line]:
    with start_workers([OURS]) as usual, start_workers([OURS]) as tenfold:
        workers = {"usual": usual[OURS], "tenfold": tenfold[OURS]}
        for operations in (["sample", "add", "extend"], ["prioritized"]):
            for (size, worker), workload in zip(workers.items(), sizes, strict=True):
                open_all({size: worker}, workload, prioritized="prioritized" in operations)
            for operation in operations:
                timings = take_turns(workers, operation, options.repeats, options.seconds)
                before, after = ([turn.median_us for turn in timings[size]] for size in workers)
                yield f"{name}: {operation}, µs", before, after, allowed
    before, after = ([memory.footprint(Setup(workload, True)).full / 1e6] for workload in sizes)
    yield f"{name}: memory, MB", before, after, 10


def _job(actors: int, options: Options) -> list[float]:
    start = time.monotonic()
    with job.start_job(replace(SMALL, capacity=10_000), idle_actors=actors - 1) as clients:
        started = time.monotonic() - start
        waits = take_turns({OURS: clients["learner"]}, "wait", options.repeats, 2 * options.seconds)[OURS]
        ranks = psutil.Process(clients["learner"].call("pid")).parent().children()
        megabytes = sum(rank.memory_full_info().pss for rank in ranks) / 1e6
    return [started, megabytes, median(turn.mean_us for turn in waits)]


def _ranks(options: Options) -> Iterator[Line]:
    """From 3 to 30, on the same cores."""
    figures = {"start, s": 10, "memory, MB": 10, "a learner's mean wait, µs": CALL}
    for (name, allowed), before, after in zip(
        figures.items(), _job(1, options), _job(28, options), strict=True
    ):
        yield f"ranks: {name}", [before], [after], allowed


def run(options: Options) -> dict[str, Any]:
    console.log("growth")
    lines = [
        *_tables("capacity", [SMALL, replace(SMALL, capacity=10 * SMALL.capacity)], CALL, options),
        *_tables("fields", [_columns(20), _columns(200)], 10, options),
        *_ranks(options),
    ]
    rows = []
    for name, before, after, allowed in lines:
        ratios = [late / early for early, late in zip(before, after, strict=True)]
        figures = map(number, (median(before), median(after)))
        rows.append([name, *figures, spread(ratios), f"{allowed:g}", verdict(median(ratios) <= allowed)])
    show("Growth at ten times the size", ["", "usual", "tenfold", "growth", "allowed", ""], rows)
    return {"lines": lines}
