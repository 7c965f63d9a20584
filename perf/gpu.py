"""Suite `gpu`: tables and jobs on one GPU, against TorchRL on the same GPU and against plain copies.

A call's time is the mean over a turn that ends with a synchronisation, so it counts host and device alike.
"""

from functools import partial
from typing import Any

import torch

import conduit_hpc as conduit
from perf.buffer import Buffer, Setup
from perf.contenders import OURS
from perf.job import start_job
from perf.operations import OPERATIONS, time_training
from perf.options import Options
from perf.ours import Conduit
from perf.peers.torchrl import TorchRL
from perf.report import Metric, console, show_comparisons
from perf.timing import Timing, Turn, alternate, time_calls
from perf.workloads import BATCH, BLOCK, TARGETED, Workload, targets


def _mean(timing: Timing) -> float:
    return timing.mean_us


TABLE_METRICS = {
    "sample": Metric("sample", targets(2, 2, 2), _mean),
    "add": Metric("add 1 row", {}, _mean),
    "extend": Metric(f"extend {BLOCK} rows", {}, _mean),
    "prioritized": Metric("prioritized", {}, _mean),
}
AGAINST_COPY = Metric("sample, against a copy", {"wide": 0.8}, _mean)
LARGE = 16 * BATCH  # rows, of which the GPU's time is longer than the host's
LARGE_AGAINST_COPY = Metric(f"sample {LARGE:,}, against a copy", {}, _mean)
HOST_TIER = Metric("sample from the host tier", {"wide": 0.85}, _mean)
JOB_METRICS = {
    "sample": [Metric("job, µs a batch", {}, _mean)],
    "wait": [Metric("job, median wait", {}), Metric("job, mean wait", {}, _mean)],
    "train": [Metric("job, batch and step", {}, _mean)],
}
AGAINST_STEP = Metric("job, against the step alone", {}, _mean)


class DeviceInput(Conduit):
    """Gets its rows as device tensors, as TorchRL does."""

    convert_array = TorchRL.convert_array


class Spilled(Conduit):
    """Its reserve leaves it none of the GPU's memory."""

    def make_table(self) -> Any:
        return conduit.Table(self.capacity, device="cuda", seed=0, reserve=2**60)


def run(options: Options) -> dict[str, Any]:
    comparisons = []
    for workload in options.pick_workloads():
        comparisons += _tables(workload, options)
    if options.pick_operations(["wait"]):
        for workload in options.pick_workloads(TARGETED):
            comparisons += _jobs(workload, options)
    show_comparisons(f"{torch.cuda.get_device_name()}: µs a call, batch {BATCH}", comparisons)
    return {"gpu": torch.cuda.get_device_name(), "comparisons": comparisons}


def _alternate(turns: dict[str, Turn], options: Options) -> dict[str, list[Timing]]:
    return alternate(turns, options.repeats, options.seconds)


def _filled(make: type[Buffer], **setup: Any) -> Buffer:
    buffer = make(Setup(device="cuda", **setup))
    buffer.fill()
    return buffer


def _copy(workload: Workload, source: str, rows: int = BATCH) -> Turn:
    """One contiguous copy of a batch's bytes to the GPU, from sources too many to stay in its cache."""
    size = rows * workload.row_bytes
    sources = torch.randint(
        256, (8, size), dtype=torch.uint8, device=source, pin_memory=source == "cpu"
    ).unbind()
    target, turns = torch.empty(size, dtype=torch.uint8, device="cuda"), iter(range(2**62))
    call = lambda: target.copy_(sources[next(turns) % 8], non_blocking=True)  # noqa: E731
    return partial(time_calls, call, finish=torch.cuda.synchronize)


def _tables(workload: Workload, options: Options) -> list[Any]:
    comparisons, buffers, opened = [], {}, None
    for operation in options.pick_operations(TABLE_METRICS):
        console.log(f"gpu: {workload.name}, {operation}")
        if opened != (prioritized := operation == "prioritized"):
            makers = {OURS: DeviceInput, "torchrl": TorchRL}
            buffers = {
                name: _filled(make, workload=workload, prioritized=prioritized)
                for name, make in makers.items()
            }
            opened = prioritized
        turns = {name: partial(OPERATIONS[operation], buffer) for name, buffer in buffers.items()}
        comparisons.append(TABLE_METRICS[operation].compare(workload.name, _alternate(turns, options)))
        if operation == "sample":
            turns = {OURS: turns[OURS], "copy": _copy(workload, "cuda")}
            comparisons.append(AGAINST_COPY.compare(workload.name, _alternate(turns, options)))
            large = partial(buffers[OURS].table.sample, LARGE)
            turns = {
                OURS: partial(time_calls, large, finish=torch.cuda.synchronize),
                "copy": _copy(workload, "cuda", LARGE),
            }
            comparisons.append(LARGE_AGAINST_COPY.compare(workload.name, _alternate(turns, options)))
            spilled = partial(OPERATIONS[operation], _filled(Spilled, workload=workload))
            turns = {OURS: spilled, "pinned copy": _copy(workload, "cpu")}
            comparisons.append(HOST_TIER.compare(workload.name, _alternate(turns, options)))
    return comparisons


def _jobs(workload: Workload, options: Options) -> list[Any]:
    console.log(f"gpu: {workload.name}, job")
    peer = _filled(TorchRL, workload=workload, prefetch=True)
    comparisons = []
    with start_job(workload, learner_device="cuda") as clients:
        for operation, metrics in JOB_METRICS.items():
            turns = {
                OURS: _remote(clients["learner"], operation),
                "torchrl": partial(OPERATIONS[operation], peer),
            }
            timings = _alternate(turns, options)
            comparisons += [metric.compare(workload.name, timings) for metric in metrics]
        turns = {OURS: turns[OURS], "step alone": partial(time_training, lambda: None)}
        comparisons.append(AGAINST_STEP.compare(workload.name, _alternate(turns, options)))
    return comparisons


def _remote(client: Any, operation: str) -> Turn:
    return lambda seconds: Timing(**client.call("measure", operation=operation, seconds=seconds))
