"""Suite `schedule`: the scheduler against no overlap, and against the best of a grid of pinned schedules."""

from statistics import median
from typing import Any

from perf.loops import LOOPS, start_arms, take_turns
from perf.options import Options
from perf.report import console, number, show, spread, verdict

GRID = {
    f"{prefetch} ahead, {steps} a round, segments of {segment}": {
        "prefetch": prefetch,
        "steps": steps,
        "segment": segment,
    }
    for prefetch, steps, segment in [(1, 1, 1), (2, 1, 16), (4, 2, 1), (8, 1, 64), (8, 4, 256), (16, 8, 16)]
}
ARMS = {"auto": {}, "off": {"overlap": False}, **GRID}
FALLS = {"wide": 0.985, "on-policy Open X": 0.8}
CHANGING = ("small", "mixed, on CPUs")  # Their steps change fivefold, both ways.


def run(options: Options) -> dict[str, Any]:
    results: dict[str, Any] = {}
    turn = {"repeats": options.repeats, "seconds": 2 * options.seconds}
    for loop in options.pick_loops(LOOPS):
        console.log(f"schedule: {loop.name}")
        with start_arms(loop, {arm: {"schedule": pinned} for arm, pinned in ARMS.items()}) as learners:
            results[loop.name] = take_turns(learners, **turn)
            for name, before, scale in [("5x slower", 1, 5), ("5x faster", 5, 1)] * (loop.name in CHANGING):
                changing = turn | {"repeats": min(options.repeats, 3), "before": before, "scale": scale}
                results[f"{loop.name}, {name}"] = take_turns(learners, **changing, settle=200)

    rows = []
    for name, arms in results.items():
        auto, off = arms["auto"], arms["off"]
        falls = {
            key: [1 - a / b for a, b in zip(auto[key], off[key], strict=True)]
            for key in ("exposed", "median")
        }
        met = verdict(median(falls["exposed"]) >= FALLS[name]) if name in FALLS else ""
        micros = [number(1e6 * median(arm["exposed"])) for arm in (off, auto)]
        rows.append([name, *micros, *(spread(falls[key], "{:.1%}") for key in falls), met])
    show(
        "Exposed µs a step, or a generation",
        ["", "no overlap", "auto", "fall in the mean", "in the median", ""],
        rows,
    )

    rows = []
    for name, arms in results.items():
        times = {arm: figures["iteration"] for arm, figures in arms.items()}
        best = min(["off", *GRID], key=lambda arm: median(times[arm]))
        cells = [name, number(1e3 * median(times["auto"]))]
        for other, most in [(best, 1.1), ("off", 1.03)]:
            ratios = [a / b for a, b in zip(times["auto"], times[other], strict=True)]
            cells += [spread(ratios), verdict(median(ratios) <= most)]
        rows.append([*cells, best])
    show("Iteration, auto", ["", "ms", "over the best", "1.1", "over no overlap", "1.03", "the best"], rows)
    return results
