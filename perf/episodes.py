"""Suite `episodes`: views against the peers that have them, and what writers and large tables cost."""

from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from perf.buffer import Setup
from perf.contenders import OURS
from perf.options import Options
from perf.remote import open_all, start_workers, take_turns
from perf.report import Comparison, Metric, console, show_comparisons
from perf.timing import Turn, alternate, time_calls
from perf.workloads import BATCH, EPISODE, FRAMES, LENGTH, N_STEP, STEPS, WORKLOADS, Workload

WRITER_ENVS = 1024
TARGETS = dict(zip(STEPS, (2, 1.4, 1.4), strict=True))  # The wider two are bound by memory bandwidth.
VIEWS = {
    "transitions": (Metric(f"{N_STEP} steps, {FRAMES} frames", TARGETS), ["cpprb", "sb3"]),
    "sequences": (Metric(f"sequences of {LENGTH}", TARGETS), ["flashbax", "torchrl"]),
}
WRITER = Metric(f"step of {WRITER_ENVS:,} environments", dict.fromkeys(STEPS, 0.5))
GROWTH = {view: Metric(f"{view}, 10^7 steps", dict.fromkeys(STEPS, 1 / 3)) for view in VIEWS}


def run(options: Options) -> dict[str, Any]:
    comparisons = []
    for workload in options.pick_workloads(STEPS):
        for view in options.pick_operations(VIEWS):
            console.log(f"episodes: {workload.name}, {view}")
            metric, peers = VIEWS[view]
            with start_workers(options.pick_contenders([OURS, *peers]), "Episodes") as workers:
                open_all(workers, workload, view=view)
                timings = take_turns(workers, "sample", options.repeats, options.seconds)
            comparisons.append(metric.compare(workload.name, timings))
        if options.pick_operations(["writer"]):
            comparisons.append(_writer(workload, options))
    if options.pick_operations(["growth"]):
        comparisons += [_growth(view, options) for view in VIEWS]
    show_comparisons(f"Episodes: median µs a call, batch {BATCH}", comparisons)
    return {"comparisons": comparisons}


def _writer(workload: Workload, options: Options) -> Comparison:
    """Against an `extend` of the same arrays. Some of the environments end an episode in most steps."""
    import conduit_hpc as conduit

    step, never = workload.rows(WRITER_ENVS), np.zeros(WRITER_ENVS, bool)
    writer = conduit.Table(workload.capacity, view=conduit.Transitions(N_STEP)).writer(WRITER_ENVS)
    endings = cycle(np.random.default_rng(0).random((997, WRITER_ENVS)) < 1 / EPISODE)
    calls = {
        OURS: lambda: writer.add(step, next(endings), never, step["obs"]),
        "extend": partial(conduit.Table(workload.capacity).extend, step),
    }
    for call in list(calls.values()) * (workload.capacity // WRITER_ENVS + 1):
        call()
    turns: dict[str, Turn] = {name: partial(time_calls, call) for name, call in calls.items()}
    return WRITER.compare(workload.name, alternate(turns, options.repeats, options.seconds))


def _growth(view: str, options: Options) -> Comparison:
    from perf.ours import Episodes

    workload, turns = WORKLOADS[STEPS[0]], {}
    for name, capacity in {OURS: 10**6 if options.quick else 10**7, "10^4 steps": 10**4}.items():
        buffer = Episodes(Setup(replace(workload, capacity=capacity), view=view))
        buffer.fill()
        turns[name] = partial(time_calls, buffer.sample)
    return GROWTH[view].compare(workload.name, alternate(turns, options.repeats, options.seconds))
