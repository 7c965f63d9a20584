"""Suite `memory`: the resident memory that a full Table adds, against its payload."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import psutil

from perf.buffer import Setup
from perf.options import Options
from perf.report import console, number, show, verdict
from perf.workloads import BATCH, STEPS

ALLOWED_SHARE = 0.05
ALLOWED_ROW_BYTES = 64


@dataclass(frozen=True)
class Footprint:
    workload: str
    sampler: str
    rows: int
    payload: int
    full: int  # bytes added once the table is full
    sampling: int  # and once it has also handed out batches, which are the caller's and have no target

    def cells(self) -> list[str]:
        allowed = self.payload * (1 + ALLOWED_SHARE) + ALLOWED_ROW_BYTES * self.rows
        megabytes = [number(size / 1e6) for size in (self.payload, self.full, allowed)]
        extra = f"{(self.full - self.payload) / self.rows:,.0f}"
        met = verdict(self.full <= allowed)
        return [self.workload, self.sampler, *megabytes, met, extra, number(self.sampling / 1e6)]


def run(options: Options) -> list[Footprint]:
    footprints = []
    for workload in options.pick_workloads() + options.pick_workloads(STEPS):
        console.log(f"memory: {workload.name}")
        is_steps = workload.name in STEPS
        for setup in (
            [Setup(workload, view="transitions")] if is_steps else [Setup(workload), Setup(workload, True)]
        ):
            footprints.append(footprint(setup))
    columns = ["workload", "sampler", "payload", "added", "target", "", "extra B a row", "with batches"]
    show("Memory of a full table: MB", columns, [its.cells() for its in footprints])
    return footprints


def footprint(setup: Setup) -> Footprint:
    """A fresh process has no freed memory for the table to hide in."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, setup).result()


def _measure(setup: Setup) -> Footprint:
    from perf.ours import Conduit, Episodes  # keeps torch out of the harness's own process

    workload, make = setup.workload, Episodes if setup.view else Conduit
    tiny = make(replace(setup, workload=replace(workload, capacity=BATCH)))
    tiny.fill()
    _batch = tiny.sample()  # both stay alive, so that their memory is not reused below

    before = _resident()
    buffer = make(setup)
    buffer.fill()
    buffer.table.sample(1)  # builds whatever the sampler builds lazily
    full = _resident() - before
    _batches = [buffer.sample() for _ in range(2)]
    sampling = _resident() - before

    sampler = setup.view or ("prioritized" if setup.prioritized else "uniform")
    rows = workload.capacity
    return Footprint(workload.name, sampler, rows, rows * workload.row_bytes, full, sampling)


def _resident() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # memory that was freed, our input rows' above all, is not the table's
    return psutil.Process().memory_info().rss
