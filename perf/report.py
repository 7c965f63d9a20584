"""Results: tables for the reader, and JSON with every raw number."""

import json
import os
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from perf import OUTPUT
from perf.contenders import OURS
from perf.options import Options
from perf.timing import Timing

console = Console(log_path=False)
if not console.is_terminal:
    console.width = 140  # the default of 80 would cut figures short in a log


@dataclass(frozen=True)
class Metric:
    """A figure derived from a timing, and by how much we should beat the best peer on each workload."""

    label: str
    targets: dict[str, float] = field(default_factory=dict)
    value: Callable[[Timing], float] = lambda timing: timing.median_us
    higher_is_better: bool = False

    def compare(self, workload: str, timings: dict[str, list[Timing]]) -> "Comparison":
        values = {name: [*map(self.value, turns)] for name, turns in timings.items()}
        return Comparison(
            self.label, workload, values, self.targets.get(workload), self.higher_is_better, timings
        )


@dataclass(frozen=True)
class Comparison:
    """One figure for each contender and repeat."""

    label: str
    workload: str
    values: dict[str, list[float]]
    target: float | None = None
    higher_is_better: bool = False
    timings: dict[str, list[Timing]] = field(default_factory=dict)

    @property
    def ratio(self) -> float:
        """Our advantage over the best peer."""
        ours = median(self.values[OURS])
        return min(self._advantage(ours, median(its)) for name, its in self.values.items() if name != OURS)

    def cells(self) -> list[str]:
        medians = {name: median(values) for name, values in self.values.items()}
        ours = medians.pop(OURS, None)
        ranked = sorted(medians, key=medians.__getitem__, reverse=self.higher_is_better)
        cells = [self.label, self.workload, number(ours)]
        if not ranked:
            return cells
        best, *others = ranked
        ratio = spread = met = ""
        if ours is not None:
            ratios = [*map(self._advantage, self.values[OURS], self.values[best])]
            ratio, spread = f"{number(self.ratio)}x", f"{number(min(ratios))} to {number(max(ratios))}"
            met = verdict(self.ratio >= self.target) if self.target else ""
        target = f"{round(self.target, 2):g}x" if self.target else ""
        rest = ", ".join(f"{name} {number(medians[name])}" for name in others)
        return [*cells, best, number(medians[best]), ratio, spread, target, met, rest]

    def _advantage(self, ours: float, peer: float) -> float:
        return ours / peer if self.higher_is_better else peer / ours


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def spread(values: Sequence[float], form: str = "{:.2f}") -> str:
    return f"{form} ({form} to {form})".format(median(values), min(values), max(values))


def verdict(met: bool) -> str:
    return "[green]met[/]" if met else "[red]missed[/]"


def show(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left", collapse_padding=True)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", no_wrap=index < len(columns) - 1)
    for row in rows:
        table.add_row(*row)
    if rows:
        console.print(table)


def show_comparisons(title: str, comparisons: Sequence[Comparison]) -> None:
    labels = [comparison.label for comparison in comparisons]
    grouped = sorted(comparisons, key=lambda comparison: labels.index(comparison.label))
    columns = ["", "workload", OURS, "best peer", "its median", "ratio", "spread", "target", "", "others"]
    show(title, columns, [comparison.cells() for comparison in grouped])


def save(suite: str, options: Options, results: Any) -> None:
    """Write a suite's results, which may hold dataclasses."""
    machine = {"platform": platform.platform(), "python": platform.python_version(), "cores": os.cpu_count()}
    path = OUTPUT / f"{suite}-{time.strftime('%Y%m%d-%H%M%S')}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"machine": machine, "options": options, "results": results}
    path.write_text(json.dumps(record, default=asdict, indent=1))
    console.print(f"Raw numbers: {path}")
