"""The command line."""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass, replace

from perf.contenders import CONTENDERS
from perf.loops import LOOPS, Loop
from perf.operations import OPERATIONS
from perf.workloads import ROWS, WORKLOADS, Workload

SUITES = ["table", "episodes", "job", "transfer", "memory"]
INTERFACES = ["table", "episodes", "kinds", "job", "adapters", "commands"]


@dataclass(frozen=True)
class Options:
    suites: list[str]
    quick: bool
    repeats: int
    seconds: float
    contenders: list[str] | None
    workloads: list[str] | None
    operations: list[str] | None
    loops: list[str] | None
    interfaces: list[str] | None
    shapes: int
    seed: int

    @classmethod
    def parse(cls) -> "Options":
        parser = argparse.ArgumentParser(prog="python -m perf", description="Time conduit_hpc and its peers.")
        add = parser.add_argument
        add("suites", nargs="*", default=SUITES, metavar="suite", help=f"default: {' '.join(SUITES)}")
        add("--quick", action="store_true", help="a smoke test: a tenth of the rows, and short turns")
        add("-r", "--repeats", type=int, help="turns for each contender (default 5; quick 2)")
        add("-s", "--seconds", type=float, help="the length of a turn (default 0.15; quick 0.05)")
        add("-c", "--contenders", nargs="+", choices=CONTENDERS)
        add("-w", "--workloads", nargs="+", choices=WORKLOADS)
        add(
            "-o",
            "--operations",
            nargs="+",
            choices=[*OPERATIONS, "idle", "transitions", "sequences", "writer", "growth"],
        )
        add("-l", "--loops", nargs="+", choices=LOOPS)
        add("-i", "--interfaces", nargs="+", choices=INTERFACES, help="of the sweep")
        add("--shapes", type=int, default=12, help="that the sweep draws, beside its corners (default 12)")
        add("--seed", type=int, default=0, help="of those shapes")
        args = parser.parse_args()
        args.repeats = args.repeats or (2 if args.quick else 5)
        args.seconds = args.seconds or (0.05 if args.quick else 0.15)
        return cls(**vars(args))

    def pick_contenders(self, offered: Iterable[str]) -> list[str]:
        return _pick(offered, self.contenders)

    def pick_operations(self, offered: Iterable[str]) -> list[str]:
        return _pick(offered, self.operations)

    def pick_interfaces(self) -> list[str]:
        return _pick(INTERFACES, self.interfaces)

    def pick_loops(self, offered: Iterable[str]) -> list[Loop]:
        return [LOOPS[name] for name in _pick(offered, self.loops)]

    def pick_workloads(self, offered: Iterable[str] = ROWS) -> list[Workload]:
        picked = [WORKLOADS[name] for name in _pick(offered, self.workloads)]
        return [replace(w, capacity=w.capacity // 10) for w in picked] if self.quick else picked


def _pick(offered: Iterable[str], wanted: list[str] | None) -> list[str]:
    return [name for name in offered if wanted is None or name in wanted]
