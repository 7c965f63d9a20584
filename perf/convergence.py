"""Suite `convergence`: our agents beside Stable-Baselines3's, with the same settings, seed after seed.

It takes most of an hour, so it runs only when named. Finished runs are kept, and are not repeated.
A run's clock starts at its first step: that leaves out a few seconds of imports on either side.
"""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from perf import OUTPUT, ROOT
from perf.contenders import CONTENDERS, OURS
from perf.options import Options
from perf.report import console, number, show, verdict

FOLDER = OUTPUT / "convergence"
PEER = "sb3"
LABELS = {OURS: "conduit_hpc", PEER: "Stable-Baselines3"}
STEPS, SECONDS, RETURN = range(3)  # the columns of a run's episodes
WINDOW = 0.1  # Returns are averaged over this share of the steps.
REACHED = 0.9  # of the way from the peer's first return to its final one


@dataclass(frozen=True)
class Task:
    config: str
    steps: int
    target: float | None  # how many times sooner we should reach the return

    @property
    def agent(self) -> str:
        return self.config.split("_")[0]


TASKS = [
    Task("ppo_cartpole", 100_000, 1.25),
    Task("sac_pendulum", 6000, None),
    Task("dqn_mountaincar", 120_000, 1.44),
]


def _train_ours(task: Task, seed: int, path: Path) -> None:
    output = path.with_suffix("")
    (output / "metrics.jsonl").unlink(missing_ok=True)
    overrides = [f"seed={seed}", f"params.steps={task.steps}", f"output={output}"]
    subprocess.run(
        [sys.executable, "-m", "conduit_hpc.launch", task.config, *overrides], check=True, capture_output=True
    )
    start, *entries = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    episodes = [
        (e["scalars"]["steps"], e["time"] - start["time"], e["scalars"]["episode_return"]) for e in entries
    ]
    path.write_text(json.dumps(episodes))


def _train_peer(task: Task, seed: int, path: Path, threads: int, steps: int) -> None:
    from conduit_hpc import config

    job, _ = config.load(task.config, [f"params.steps={steps}"])
    (table,) = job.tables.values()
    settings = json.dumps([task.agent, table.model_dump(), job.params, seed, threads, str(path)])
    command = [*CONTENDERS[PEER].python(), "-m", "perf.peers.sb3_training", settings]
    subprocess.run(command, cwd=ROOT, check=True)


def _best_threads(task: Task) -> int:
    """The peer gets whichever of one and two threads is faster in a short trial."""
    rates = {}
    for threads in (1, 2):
        if not (path := FOLDER / f"{task.config}-trial-{threads}.json").exists():
            _train_peer(task, 0, path, threads, task.steps // (10 if task.agent == "sac" else 24))
        last = json.loads(path.read_text())[-1]
        rates[threads] = last[STEPS] / last[SECONDS]
    return max(rates, key=rates.__getitem__)


def _episodes(task: Task, name: str, seed: int) -> np.ndarray:
    if not (path := FOLDER / f"{task.config}-{name}-{seed}.json").exists():
        console.log(f"convergence: {task.config}, {name}, seed {seed}")
        _train_ours(task, seed, path) if name == OURS else _train_peer(
            task, seed, path, _best_threads(task), task.steps
        )
    return np.array(json.loads(path.read_text()))


def _curves(runs: list[np.ndarray], task: Task, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """A grid along the axis, and each run's recent mean return there. A finished run keeps its last."""
    grid, curves = np.linspace(0, max(run[-1, axis] for run in runs), 400), []
    for run in runs:
        sums, ends = np.append(0, np.cumsum(run[:, RETURN])), np.arange(1, len(run) + 1)
        starts = np.searchsorted(run[:, STEPS], run[:, STEPS] - WINDOW * task.steps, "right")
        curves.append(np.interp(grid, run[:, axis], (sums[ends] - sums[starts]) / (ends - starts)))
    return grid, np.array(curves)


def _band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean over seeds, and the half-width of its 95% confidence interval."""
    return curves.mean(0), stats.sem(curves) * stats.t.ppf(0.975, len(curves) - 1)


def _summary(task: Task, runs: dict[str, list[np.ndarray]]) -> list[str]:
    finals = {name: _band(_curves(its, task, STEPS)[1][:, -1]) for name, its in runs.items()}
    first = _curves(runs[PEER], task, STEPS)[1][:, 0].mean()
    goal, seconds = first + REACHED * (finals[PEER][0] - first), {}
    for name, its in runs.items():
        grid, curves = _curves(its, task, SECONDS)
        seconds[name] = grid[curves.mean(0) >= goal].min(initial=np.inf)
    sooner = seconds[PEER] / seconds[OURS]
    paces = [peer[-1, SECONDS] / ours[-1, SECONDS] for ours, peer in zip(runs[OURS], runs[PEER], strict=True)]
    return [
        task.config,
        *(f"{mean:.0f} ± {width:.0f}" for mean, width in finals.values()),
        verdict(finals[OURS][0] >= finals[PEER][0] - finals[PEER][1]),
        f"{goal:.0f}",
        *map(number, seconds.values()),
        f"{sooner:.2f}x",
        f"{task.target}x {verdict(sooner >= task.target)}" if task.target else "",
        f"{np.median(paces):.2f}x ({min(paces):.2f} to {max(paces):.2f})",
    ]


def _plot(results: dict[Task, dict[str, list[np.ndarray]]], path: Path) -> None:
    figure = Figure((3.8 * len(results), 5.6), layout="constrained")
    panels = figure.subplots(2, len(results), squeeze=False, sharey="col")
    for column, (task, runs) in enumerate(results.items()):
        panels[0, column].set_title(task.config)
        for axis, label in {STEPS: "environment steps", SECONDS: "seconds"}.items():
            panel = panels[axis, column]
            for name, its in runs.items():
                grid, curves = _curves(its, task, axis)
                mean, width = _band(curves)
                panel.plot(grid, mean, label=LABELS[name])
                panel.fill_between(grid, mean - width, mean + width, alpha=0.2)
            panel.set(xlabel=label, ylabel="return" * (column == 0))
            panel.locator_params("x", nbins=5)
    panels[0, 0].legend()
    figure.savefig(path, dpi=90)


def run(options: Options) -> dict[str, Any]:
    FOLDER.mkdir(parents=True, exist_ok=True)
    results = {}
    for task in TASKS:
        pairs = [[_episodes(task, name, seed) for name in LABELS] for seed in range(options.repeats)]
        results[task] = dict(zip(LABELS, map(list, zip(*pairs, strict=True)), strict=True))
    rows = [_summary(task, runs) for task, runs in results.items()]
    columns = [
        "",
        "final return",
        "the peer's",
        "",
        "goal",
        "seconds to it",
        "the peer's",
        "sooner",
        "target",
        "steps a second",
    ]
    show(f"Convergence: {options.repeats} seeds, with 95% confidence intervals", columns, rows)
    _plot(results, FOLDER / "convergence.png")
    console.print(f"Plot: {FOLDER / 'convergence.png'}")
    return {"summary": rows}
