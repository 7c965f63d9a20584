"""Suite `sweep`: each feature through each interface, on shapes drawn at random, against the fastest peer."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from perf import OUTPUT, commands, episodes, frameworks, job, shapes
from perf.contenders import GUEST, OURS
from perf.options import Options
from perf.remote import open_all, start_workers, take_turns
from perf.report import Comparison, Metric, console, number, show, show_comparisons, verdict
from perf.timing import Timing
from perf.workloads import Workload

PEERS = ["cpprb", "sb3", "torchrl", "flashbax"]  # Reverb and RLlib are never the fastest in one process.
KINDS = {  # A queue's sample puts its batch in first.
    "Queue": (["flashbax"], ["sample"]),
    "Epochs": (["torchrl"], ["sample"]),
    "Ragged": (["torchrl"], ["sample", "add", "extend"]),
}
TARGET = 3  # for the geometric mean. Each cell's is 1.


def _cell(
    label: str, workload: Workload, timings: dict[str, list[Timing]], by_mean: bool = False
) -> Comparison:
    metric = Metric(label, {workload.name: 1}, lambda timing: timing.mean_us if by_mean else timing.median_us)
    return metric.compare(workload.name, timings)


def _table(options: Options) -> Iterator[Comparison]:
    with start_workers(options.pick_contenders([OURS, *PEERS])) as workers:
        for workload in shapes.CORNERS + shapes.drawn(options.shapes, options.seed):
            for operations in filter(
                None, map(options.pick_operations, (["sample", "add", "extend"], ["prioritized"]))
            ):
                able = {
                    name: workers[name]
                    for name in open_all(workers, workload, prioritized="prioritized" in operations)
                }
                for operation in operations:
                    timings = take_turns(able, operation, options.repeats, options.seconds)
                    yield _cell(f"Table {operation}", workload, timings)


def _episodes(options: Options) -> Iterator[Comparison]:
    for view in options.pick_operations(episodes.VIEWS):
        with start_workers(options.pick_contenders([OURS, *episodes.VIEWS[view][1]]), "Episodes") as workers:
            for workload in shapes.drawn(options.shapes // 2, options.seed, episodes=True):
                open_all(workers, workload, view=view)
                yield _cell(
                    f"Table {view}", workload, take_turns(workers, "sample", options.repeats, options.seconds)
                )


def _kinds(options: Options) -> Iterator[Comparison]:
    for kind, (peers, operations) in KINDS.items():
        with start_workers(options.pick_contenders([OURS, *peers]), kind) as workers:
            for workload in shapes.drawn(options.shapes // 2, options.seed):
                open_all(workers, shapes.listed(workload) if kind == "Ragged" else workload)
                for operation in options.pick_operations(operations):
                    timings = take_turns(workers, operation, options.repeats, options.seconds)
                    yield _cell(f"{kind} {operation}", workload, timings)


def _job(options: Options) -> Iterator[Comparison]:
    """Back-to-back calls, by their mean: nothing hides behind a learner's step. Only Reverb serves too."""
    with start_workers([GUEST, "reverb"]) as workers:
        for workload in shapes.CORNERS[1:] + shapes.drawn(options.shapes // 3, options.seed):
            open_all(workers, workload, prefetch=True)
            with job.start_job(workload) as clients:
                for operation in options.pick_operations(["sample", "add", "extend"]):
                    rank = clients["learner" if operation == "sample" else "actor"]
                    timings = take_turns(
                        workers | {"job": rank}, operation, options.repeats, 2 * options.seconds
                    )
                    for way in ("job", GUEST):
                        pair = {OURS: timings[way], "reverb": timings["reverb"]}
                        yield _cell(f"{way} {operation}", workload, pair, by_mean=True)


def _adapters(options: Options) -> Iterator[Comparison]:
    for workload in shapes.CORNERS[1:] + shapes.drawn(options.shapes // 2, options.seed):
        yield from frameworks.compare(workload, options)


def plot(ratios: dict[str, list[float]]) -> None:
    axes = Figure(figsize=(7, 0.28 * len(ratios) + 1), layout="constrained").subplots()
    for label, its in reversed(ratios.items()):
        axes.scatter(its, [label] * len(its), s=18, c=["C0" if ratio >= 1 else "C3" for ratio in its])
    axes.axvline(1, color="gray", linewidth=1)
    axes.set(xscale="log", xlabel="our speed over the fastest peer's")
    OUTPUT.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(OUTPUT / "sweep.png", dpi=110)


def run(options: Options) -> dict[str, Any]:
    cells: dict[str, list[Comparison]] = {}
    parts = {"table": _table, "episodes": _episodes, "kinds": _kinds, "job": _job, "adapters": _adapters}
    for name in [name for name in options.pick_interfaces() if name in parts]:
        for cell in parts[name](options):
            console.log(f"{cell.label}, {cell.workload}: {number(cell.ratio)}x")
            cells.setdefault(cell.label, []).append(cell)
    everything = [cell for its in cells.values() for cell in its]
    show_comparisons("Sweep: µs a call", everything)
    plot({label: [cell.ratio for cell in its] for label, its in cells.items()})
    rows = []
    for label, its in (cells | {"All": everything} if cells else {}).items():
        ratios = [cell.ratio for cell in its]
        met = min(ratios) >= 1 and (label != "All" or geometric_mean(ratios) >= TARGET)
        figures = map(number, (min(ratios), geometric_mean(ratios), max(ratios)))
        rows.append([label, str(len(its)), *figures, verdict(met)])
    show(
        "Sweep: our speed over the fastest peer's", ["", "cells", "worst", "geometric mean", "best", ""], rows
    )
    return {"cells": everything} | (commands.run(options) if "commands" in options.pick_interfaces() else {})
