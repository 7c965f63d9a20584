"""Predicts a step: the real placer, scheduler and round planner make the traffic, and SimGrid plays it."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from conduit_hpc import config
from conduit_hpc.planning import costs
from conduit_hpc.planning.fabric import FabricMap
from conduit_hpc.planning.offline import plan_on
from conduit_hpc.planning.plan import Plan, Seat
from conduit_hpc.planning.routing import Router, narrowest
from conduit_hpc.planning.scheduler import Pace, schedule_delivery
from perf import ROOT
from perf.scaling.rounds import Planner

SIMGRID_PYTHON = os.environ.get("SIMGRID_PYTHON", "/usr/bin/python3")  # Debian's python3-simgrid


def plan_of(settings: dict[str, Any], fabric: FabricMap, nodes: int) -> Plan:
    return plan_on(config.load(settings)[0], fabric, nodes)


def sample_often(plane: Any) -> None:
    table = plane.table("replay")
    table.extend({"number": range(64)})
    for _ in range(3000):
        table.sample()


def calibrate() -> float:
    """An owner's seconds for a piece from another, whatever its size, measured in a real job here."""
    with TemporaryDirectory() as folder:
        table = {
            "capacity": 64,
            "batch_size": 8,
            "fields": {"number": {"dtype": "int64"}},
            "split": [[0, 0], [0, 1]],
        }
        job = {"output": folder, "tables": {"replay": table}, "owners": {"count": 2}}
        job["learners"] = {"run": f"{__name__}:sample_often", "device": "cpu"}
        (path := Path(folder, "job.yaml")).write_text(json.dumps(job))
        subprocess.run(
            [sys.executable, "-m", "conduit_hpc.launch", path], cwd=ROOT, check=True, capture_output=True
        )
        entries = map(json.loads, Path(folder, "counters.jsonl").read_text().splitlines())
        flow = [entry for entry in entries if entry["source"] == "owner 0"][-1]["tables"]["replay"][
            "delivered"
        ]
    return flow["seconds"] / (flow["rows"]["node"] / table["batch_size"])


class _Traffic:
    """One round, as `play.py` takes it."""

    def __init__(self, plan: Plan, piece_seconds: float) -> None:
        self._plan, self._table, self._piece = plan, plan.tables[0], piece_seconds
        self._routers = [Router(node.kind, paths) for node, paths in zip(plan.nodes, plan.paths, strict=True)]
        self.links: dict[str, tuple[float, float]] = {}
        self.owners: list[dict[str, list[Any]]] = [{"sends": [], "work": []} for _ in plan.all("owner")]
        self.routes: dict[str, list[str]] = {}

    def add(self, source: Seat, taker: Seat, rows: int) -> None:
        size, router = rows * self._table.schema.record_size, self._routers[source.node]
        mover, landing = ("host" if seat.gpu is None else f"gpu{seat.gpu}" for seat in (source, taker))
        work = self.owners[taker.index]["work"]
        if source is taker:
            return work.append([None, 0, costs.PIECE + size / narrowest(router.gather(mover, mover, mover))])
        cell, arrival = (end if router.is_direct else "host" for end in (mover, landing))
        fill = self._piece / 2 + size / narrowest(router.gather(mover, mover, cell))
        upload = size / narrowest(router.gather("host", landing, landing)) * (arrival != landing)
        self.owners[source.index]["sends"].append([taker.index, fill])
        work.append([source.index, size, self._piece / 2 + upload])
        hops = (
            [(source.node, hop) for hop in router.within(cell, arrival)]
            if source.node == taker.node
            else [
                (source.node, router.send(self._nic(source))),
                (taker.node, self._routers[taker.node].receive(self._nic(taker))),
            ]
        )
        self.routes[f"{source.index} {taker.index}"] = [f"{node} {hop.name}" for node, hop in hops]
        self.links |= {
            f"{node} {hop.name}": (hop.rate.bandwidth, costs.latency_of([hop]) / len(hops))
            for node, hop in hops
        }

    def _nic(self, owner: Seat) -> int:
        return 0 if owner.gpu is None else self._plan.nodes[owner.node].kind.gpus[owner.gpu].nic


def simulate(plan: Plan, step: float, piece_seconds: float) -> dict[str, float]:
    """Seconds a step: in all, in the learner's calls, and of the owners' work."""
    table, owners = plan.tables[0], plan.all("owner")
    steps = schedule_delivery(table.grain, costs.predicted(plan, table, owners[0]), Pace(step)).steps
    planner, traffic = Planner(plan, steps), _Traffic(plan, piece_seconds)
    for pieces, served in planner.round()[0].steps:
        for source, learner, _, rows in pieces.tolist():
            if served[learner]:
                traffic.add(owners[source], owners[planner.homes[learner]], rows)
    scenario = {
        "links": traffic.links,
        "routes": traffic.routes,
        "owners": traffic.owners,
        "cells": table.grain.cells,
    }
    command = [SIMGRID_PYTHON, "-I", Path(__file__).with_name("play.py")]
    played = subprocess.run(command, input=json.dumps(scenario), capture_output=True, text=True)
    if played.returncode:
        raise RuntimeError(f"the simulation needs SimGrid 3.32 in {SIMGRID_PYTHON}:\n{played.stderr[-2000:]}")

    network = Router(plan.nodes[0].kind, plan.paths[0]).send(0).rate
    meeting = math.log2(len(owners)) * network.latency + planner.records.nbytes / network.bandwidth
    path = (costs.ROUND + meeting + median(planner.seconds(25)) + float(played.stdout)) / steps
    iteration = max(step + costs.HANDOVER / (steps if table.grain.bursts else 1), path)
    return {"iteration": iteration, "exposed": iteration - step, "path": path}
