"""The `conduit` command."""

import argparse
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from conduit_hpc.caches import configure_matplotlib_cache
from conduit_hpc.heap import uncollected
from conduit_hpc.observe.terminal import escape_text


def reporting(command: Callable[[], int]) -> int:
    """A command's exit status. A fault of the user's gets its message and no traceback."""
    from conduit_hpc.planning.job import JobError

    try:
        return command()
    except JobError as error:
        from conduit_hpc.launch import REFUSED

        print("conduit:", "\n".join(map(escape_text, str(error).split("\n"))), file=sys.stderr, flush=True)
        return REFUSED
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _launch(options: argparse.Namespace) -> int:
    from conduit_hpc import launch

    return launch.start(options.job, options.overrides)


def _probe(options: argparse.Namespace) -> int:
    from conduit_hpc import probing

    return probing.start(options.output, options.timeout)


@uncollected()
def _plan(options: argparse.Namespace) -> int:
    from conduit_hpc import config
    from conduit_hpc.planning.job import JobError

    overrides = [*options.overrides, *([f"fabric={options.fabric}"] if options.fabric else [])]
    job, folder = config.load(options.job, overrides)
    if not job.fabric:
        raise JobError(
            "pass --fabric: a map from `conduit probe`, or frontier, lumi-g, perlmutter or dgx-a100"
        )
    fabric = config.load_fabric(job.fabric, folder)
    job = config.with_derived_fields(job, folder)

    from conduit_hpc.observe import explain
    from conduit_hpc.planning.offline import plan_on
    from conduit_hpc.planning.placer import forecast

    plan = plan_on(job, fabric, options.nodes)
    expected = forecast(plan)
    if options.plot:
        configure_matplotlib_cache()

        from conduit_hpc.observe.drawing import draw_node

        try:
            draw_node(plan, expected, options.plot)
        except (OSError, ValueError) as error:
            raise JobError(f"cannot write the plot: {error}") from None
    if options.json:
        outlook = {"predicted_seconds": expected.seconds, "bottleneck": expected.bottleneck}
        print(json.dumps(explain.as_data(plan, options.step / 1e3) | outlook, indent=1))
    else:
        explain.show(plan, expected, fabric.origin, options.step / 1e3)
    return 0


@uncollected()
def _report(options: argparse.Namespace) -> int:
    configure_matplotlib_cache()

    from conduit_hpc.observe.report import write_report

    page = options.output or options.folder / "report.html"
    print(escape_text(write_report(options.folder, page)), escape_text(f"The report is {page}"), sep="\n")
    return 0


def _inspect(options: argparse.Namespace) -> int:
    from conduit_hpc.observe.inspection import inspect

    inspect(options.path)
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from conduit_hpc.doctor import examine

    return examine()


@uncollected()
def _sbatch(options: argparse.Namespace) -> int:
    from conduit_hpc import sbatch

    chosen = {"account": options.account, "time": options.time, "partition": options.partition}
    script = sbatch.render(
        options.job, options.overrides, options.site, options.nodes, chosen | dict(options.option)
    )
    if options.submit:
        return sbatch.submit(script)
    print(script, end="")
    return 0


def _setting(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"(?:--)?([a-z][a-z-]*)=(.+)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"expected name=value, as in qos=debug, not {text!r}")
    return match[1], match[2]


def _duration(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1e9:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, not '{text}'")


def _nodes(text: str) -> int:
    from conduit_hpc.planning.job import MOST_RANKS

    if not text.isdecimal() or not 1 <= int(text) <= MOST_RANKS:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {MOST_RANKS:,}, not '{text}'")
    return int(text)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("conduit", description="An experience data plane for distributed RL.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        function: Callable[[argparse.Namespace], int], about: str, takes_job: bool
    ) -> Callable[..., object]:
        added = commands.add_parser(function.__name__.lstrip("_"), help=about, description=about)
        added.set_defaults(run=function)
        if takes_job:
            added.add_argument("job", help="a job file, or the name of a shipped one such as dqn_cartpole")
            added.add_argument(
                "overrides", nargs="*", default=[], metavar="key.path=value", help="changes to the job file"
            )
        return added.add_argument

    command(_launch, "Run a job: as one of its ranks under srun or mpiexec, or else on this machine.", True)
    option = command(
        _probe, "Measure the nodes' links, with two ranks on each, and write a fabric map.", False
    )
    option("output", nargs="?", type=_path, default=Path("fabric.yaml"), help="default: fabric.yaml")
    option(
        "--timeout",
        type=_duration,
        default=60,
        metavar="SECONDS",
        help="for each path's self-test (default: 60)",
    )
    option = command(_plan, "Show where a job's ranks and rows would go, without MPI or a GPU.", True)
    option(
        "--fabric", metavar="NAME_OR_FILE", help="a probed map, or frontier, lumi-g, perlmutter or dgx-a100"
    )
    option("--nodes", type=_nodes, metavar="N", help="default: those that the map lists, or 1")
    option(
        "--step",
        type=_duration,
        default=10,
        metavar="MS",
        help="a learner's step, for the schedule (default: 10)",
    )
    option("--json", action="store_true", help="print the plan as JSON")
    option(
        "--plot", type=_path, metavar="FILE", help="draw a node with its links and shards, as PNG, SVG or PDF"
    )
    option = command(_report, "Write one HTML page on a run: how it learned, and where its time went.", False)
    option("folder", type=_path, help="the job's output")
    option("--output", type=_path, metavar="FILE", help="default: report.html in that folder")
    option = command(_sbatch, "Write a Slurm script that probes, runs, saves and requeues a job.", True)
    option(
        "--site",
        required=True,
        metavar="NAME_OR_FILE",
        help="frontier, lumi-g, perlmutter, dgx-a100 or generic",
    )
    option("--nodes", type=_nodes, default=1, metavar="N")
    option("--account", metavar="NAME")
    option("--partition", metavar="NAME", help="default: the site's")
    option(
        "--time",
        metavar="LIMIT",
        help="of each run, as sbatch takes it (default: the site's, or 2:00:00)",
    )
    option(
        "--option",
        type=_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other of sbatch's",
    )
    option("--submit", action="store_true", help="pass it to sbatch, in place of printing it")
    option = command(_inspect, "Summarise a checkpoint or a saved table, and verify its checksums.", False)
    option("path", type=_path, help="a file, a checkpoint's folder, or a job's output for its newest")
    command(_doctor, "Check MPI, the GPUs and the limits of this machine, and name each fix.", False)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if rest:  # Overrides may follow the options too.
        if "overrides" not in options or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        options.overrides = [*options.overrides, *rest]
    return reporting(lambda: options.run(options))


if __name__ == "__main__":
    sys.exit(main())
