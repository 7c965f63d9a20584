"""Suite `ablation`: what placement and scheduling each contribute. All rows are in host memory."""

from statistics import median
from typing import Any

from matplotlib.figure import Figure

from perf import OUTPUT
from perf.loops import LOOPS, start_arms, take_turns
from perf.options import Options
from perf.report import console, show, spread

EVEN, OFF = {"placement": {"rows": "even"}}, {"schedule": {"overlap": False}}
ARMS = {"neither": EVEN | OFF, "placement only": OFF, "scheduling only": EVEN, "both": {}}
COLOURS = ["#9aa4af", "#d9822b", "#5ba89a", "#3b82c4"]


def run(options: Options) -> dict[str, Any]:
    results = {}
    for loop in options.pick_loops(dict(list(LOOPS.items())[:6])):
        console.log(f"ablation: {loop.name}")
        with start_arms(loop, ARMS, nodes=2) as learners:
            results[loop.name] = take_turns(learners, options.repeats, seconds=2 * options.seconds)
    for figure in ("exposed", "iteration"):
        rows = [
            [name, *(spread([1e3 * seconds for seconds in arms[arm][figure]], "{:.3g}") for arm in ARMS)]
            for name, arms in results.items()
        ]
        show(f"Two nodes: {figure} ms", ["", *ARMS], rows)
    _plot(results)
    return results


def _plot(results: dict[str, Any]) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for index, (arm, colour) in enumerate(zip(ARMS, COLOURS, strict=True)):
        turns = [[1e3 * seconds for seconds in arms[arm]["exposed"]] for arms in results.values()]
        errors = [[median(its) - min(its) for its in turns], [max(its) - median(its) for its in turns]]
        places = [place + 0.2 * (index - 1.5) for place in range(len(turns))]
        axes.bar(places, list(map(median, turns)), 0.2, yerr=errors, capsize=2, label=arm, color=colour)
    axes.set_xticks(range(len(results)), list(results), fontsize=9)
    axes.set(yscale="log", ylabel="exposed ms a step, or a generation")
    axes.legend(ncols=4, loc="upper left", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    OUTPUT.mkdir(parents=True, exist_ok=True)
    figure.savefig(OUTPUT / "ablation.png", dpi=110)
