"""The study's results as a table and a plot."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from perf.report import show, spread

LABELS = {"iteration": "a step", "path": "the owners' work", "exposed": "exposed"}


def present(results: list[dict[str, Any]], origin: str, plot: Path) -> None:
    """A result has its mode, its GPUs, and a list of seconds for each figure. `origin` labels all of it."""
    modes = list(dict.fromkeys(result["mode"] for result in results))
    figure = Figure(figsize=(4.5 * len(modes), 3.4), layout="constrained")
    for mode, axes in zip(modes, figure.subplots(1, len(modes), squeeze=False)[0], strict=True):
        its = sorted(
            (result for result in results if result["mode"] == mode), key=lambda result: result["gpus"]
        )
        keys, gpus = [key for key in LABELS if key in its[0]], [result["gpus"] for result in its]
        times = {key: [[1e3 * seconds for seconds in result[key]] for result in its] for key in keys}
        work = [
            median(ms) * (count if mode == "strong" else 1)
            for ms, count in zip(times["iteration"], gpus, strict=True)
        ]
        rows = [
            [f"{count:,}", *(_cell(times[key][index]) for key in keys), f"{work[0] / work[index]:.1%}"]
            for index, count in enumerate(gpus)
        ]
        show(
            f"{mode.capitalize()} scaling, {origin}: ms", ["GPUs", *map(LABELS.get, keys), "efficiency"], rows
        )
        for key, turns in times.items():
            errors = [[median(ms) - min(ms) for ms in turns], [max(ms) - median(ms) for ms in turns]]
            axes.errorbar(gpus, list(map(median, turns)), errors, marker="o", capsize=3, label=LABELS[key])
        axes.set(
            title=f"{mode.capitalize()} scaling, {origin}",
            xlabel="GPUs",
            ylabel="ms",
            xscale="log",
            yscale="log",
        )
        axes.set_xticks(gpus, [f"{count:,}" for count in gpus])
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        axes.legend(frameon=False)
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot, dpi=110)
    print(f"The plot is {plot}")


def _cell(values: list[float]) -> str:
    return spread(values, "{:.3g}") if len(values) > 1 else f"{values[0]:.3g}"
