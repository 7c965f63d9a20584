"""Strong and weak scaling, from 8 to 1,024 GPUs."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from conduit_hpc import config, sbatch
from perf import ROOT
from perf.report import number, show, spread, verdict
from perf.scaling import figures, model, workload
from perf.scaling.rounds import Planner

GPUS = [8 << power for power in range(8)]
TEST_RATES, TEST_JOBS = ["100mbit"] * 4, [("linked", 4), ("linked", 8), ("weak", 8)]


def _write(settings: dict, folder: Path, site: str, nodes: int, options: dict[str, str | None]) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "job.yaml").write_text(json.dumps(settings | {"output": str(folder)}, indent=1))
    script = sbatch.render(str(folder / "job.yaml"), [], site, nodes, options)
    (folder / "job.sbatch").write_text(script)
    return script


def jobs(options: argparse.Namespace) -> None:
    """Write a job for each size and mode at a site, and submit them if asked."""
    on_a_node = config.load_model(sbatch.Site, options.site, "site", "slurm/sites").gpus or 1
    for mode in workload.MODES:
        for gpus in options.gpus:
            folder, chosen = (
                options.folder / f"{mode}-{gpus}",
                {"account": options.account, "time": "0:30:00"},
            )
            script = _write(workload.job(mode, gpus), folder, options.site, -(-gpus // on_a_node), chosen)
            print(folder / "job.sbatch")
            if options.submit and sbatch.submit(script):
                sys.exit(1)


def gather(options: argparse.Namespace) -> None:
    """Show the results of the jobs that have finished."""
    results = [json.loads(path.read_text()) for path in sorted(options.folder.glob("*/result.json"))]
    if not results:
        sys.exit(f"no job in {options.folder} has finished")
    figures.present(results, "measured", options.folder / "measured.png")


def simulate(options: argparse.Namespace) -> None:
    """Predict the same jobs on a fabric map, with SimGrid."""
    fabric, piece, results = config.load_fabric(options.site), model.calibrate(), []
    print(f"A piece between owners costs {1e6 * piece:.0f} µs here.")
    for mode in workload.MODES:
        for gpus in options.gpus:
            settings = workload.job(mode, gpus)
            plan = model.plan_of(settings, fabric, -(-gpus // len(fabric.node_types[0].gpus)))
            seconds = model.simulate(plan, settings["params"]["step"], piece)
            results.append({"mode": mode, "gpus": gpus} | {key: [value] for key, value in seconds.items()})
    figures.present(results, f"simulated on {Path(options.site).stem}", options.folder / "simulated.png")


def rounds(options: argparse.Namespace) -> None:
    """Measure what planning a round of 8 steps and new rows costs each owner."""
    fabric, rows = config.load_fabric(options.site), []
    for gpus in options.gpus:
        settings = workload.job("weak", gpus) | {"schedule": {"prefetch": 16}}
        planner = Planner(
            model.plan_of(settings, fabric, -(-gpus // len(fabric.node_types[0].gpus))), 8, offered=64
        )
        micros = [1e6 * seconds for seconds in planner.seconds()]
        sizes = [planner.peak_bytes() / 1e3, planner.records.nbytes / 1e3, planner.most_pieces()]
        rows.append(
            [f"{gpus:,}", spread(micros, "{:.0f}"), verdict(median(micros) < 1000), *map(number, sizes)]
        )
    show(
        "Planning a round, measured",
        ["owners", "µs", "1 ms", "memory kB", "records kB", "most pieces a step"],
        rows,
    )


def rehearse(options: argparse.Namespace) -> None:
    """As root, run small jobs on a private Slurm cluster of four nodes, beside their simulation."""
    os.chdir(ROOT)
    folders = [options.folder / "rehearsal" / f"{mode}-{units}" for mode, units in TEST_JOBS]
    for folder, (mode, units) in zip(folders, TEST_JOBS, strict=True):
        (folder / "result.json").unlink(missing_ok=True)
        _write(workload.job(mode, units, small=True), folder, "generic", 4, {"output": str(folder / "log")})
    settings = {
        "RATES": " ".join(TEST_RATES),
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "NUMBA_CACHE_DIR": "",
    }
    settings |= {"GLOO_SOCKET_IFNAME": "eth0", "PATH": os.environ["PATH"] + ":/usr/sbin"}
    each = ["bash", "-ec", 'for folder; do sbatch --wait "$folder/job.sbatch"; done', "-", *folders]
    with TemporaryDirectory() as state:
        command = ["bash", ROOT / "tests/job/slurm_cluster.sh", *each]
        subprocess.run(command, cwd=state, env=os.environ | settings, check=True, timeout=1800)

    piece, rows = model.calibrate(), []
    for folder, (mode, units) in zip(folders, TEST_JOBS, strict=True):
        job, result = workload.job(mode, units, small=True), json.loads((folder / "result.json").read_text())
        plan = model.plan_of(job, config.load_fabric(str(folder / "fabric.yaml")), 4)
        predicted, turns = (
            model.simulate(plan, job["params"]["step"], piece)["iteration"],
            result["iteration"],
        )
        close = verdict(abs(predicted / median(turns) - 1) <= 0.25) if mode == "linked" else ""
        rows.append(
            [mode, str(4 * units), spread([1e3 * t for t in turns], "{:.0f}"), number(1e3 * predicted), close]
        )
    show("Four test nodes: ms a step", ["", "ranks", "measured", "simulated", "within 25%"], rows)


def main() -> None:
    parser = argparse.ArgumentParser("python -m perf.scaling", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for function in (jobs, gather, simulate, rounds, rehearse):
        command = commands.add_parser(function.__name__, help=function.__doc__)
        command.set_defaults(run=function)
        command.add_argument(
            "--folder", type=lambda name: Path(name).absolute(), default=ROOT / "runs" / "scaling"
        )
        if function in (jobs, simulate, rounds):
            command.add_argument("--site", default="frontier", required=function is jobs)
            command.add_argument("--gpus", type=int, nargs="+", default=GPUS, choices=GPUS)
        if function is jobs:
            command.add_argument("--account")
            command.add_argument("--submit", action="store_true")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
