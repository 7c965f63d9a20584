"""Suite `placement`: the probe and the placer, on a real Slurm cluster of three nodes with one slow link.

It needs root and Slurm, so it runs only when named. As a script, this is what runs on the cluster.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from perf import ROOT
from perf.options import Options
from perf.report import number, show, verdict
from perf.workloads import WORKLOADS

MEGABITS = {"node1": 800, "node2": 100, "node3": 600}  # what each node can send
WIDE, ROWS, BATCH, SECONDS, REPEATS = WORKLOADS["wide"], 600, 64, 1.5, 3
TIGHT = f"placement.host_memory={int(0.45 * ROWS * WIDE.row_bytes)}"  # so that all three nodes are needed
ARMS = {  # overrides, and the factors by which the map misstates what nodes send
    "even": (["placement.rows=even"], {}),
    "placed, 45% fits a node": ([TIGHT], {}),
    "placed, all fits a node": ([], {}),
    "slow link taken for 2x faster": ([TIGHT], {"node2": 2}),
    "fast link taken for 2x slower": ([TIGHT], {"node1": 0.5}),
}
CONDUIT = [sys.executable, "-m", "conduit_hpc.cli"]
SRUN = ["srun", "--mpi=pmi2", "--nodes=3", "--ntasks-per-node=2"]


def run(options: Options) -> dict[str, Any]:
    from conduit_hpc.config import load_fabric, load_whole
    from conduit_hpc.planning.offline import plan_on

    with TemporaryDirectory() as folder:
        settings = {"RATES": " ".join(f"{rate}mbit" for rate in MEGABITS.values()), "PYTHONPATH": str(ROOT)}
        settings |= {
            "MPIR_CVAR_CH4_NETMOD": "ofi",
            "FI_PROVIDER": "tcp",
            "PATH": os.environ["PATH"] + ":/usr/sbin",
        }
        command = ["bash", ROOT / "tests/job/slurm_cluster.sh", sys.executable, "-m", __name__]
        subprocess.run(command, cwd=folder, env=os.environ | settings, check=True, timeout=900)
        results = json.loads(Path(folder, "results.json").read_text())
        fabric, results["map"] = load_fabric(f"{folder}/fabric.yaml"), Path(folder, "fabric.yaml").read_text()

    rows = []
    for host, kind in fabric.nodes(None):
        found = max(rate.bandwidth for rate in kind.paths("nic0", "network").values()) * 8e-6
        rows.append(
            [host, str(MEGABITS[host]), number(found), verdict(abs(found / MEGABITS[host] - 1) <= 0.15)]
        )
    show("Probe: Mbit/s sent", ["node", "set", "found", "within 15%"], rows)

    rows, even = [], median(results["even"]["rates"])
    for arm, (_, errors) in ARMS.items():
        rates, predicted = results[arm]["rates"], 1 / results[arm]["predicted_seconds"]
        close = "" if errors else verdict(abs(predicted / median(rates) - 1) <= 0.25)
        spread = f"{number(min(rates))} to {number(max(rates))}"
        rows.append(
            [arm, number(median(rates)), spread, f"{number(median(rates) / even)}x", number(predicted), close]
        )
    show(
        "Placement: batches a second",
        ["", "measured", "spread", "against even", "predicted", "within 25%"],
        rows,
    )

    job, _, _ = load_whole(
        "ppo_synthetic_openx", ["learners.count=1024", "actors.count=2048", "tables.rollouts.capacity=2.6e8"]
    )
    start = time.perf_counter()
    plan_on(job, load_fabric("frontier"), 128)
    results["planning_seconds"] = seconds = time.perf_counter() - start
    show("Planning 1,024 GPUs", ["seconds", "target", ""], [[number(seconds), "5", verdict(seconds < 5)]])
    return results


def actor(plane: Any) -> None:
    for _ in range(ROWS // 50 * (plane.rank == 0)):
        plane.table("replay").extend(WIDE.rows(50))


def learner(plane: Any) -> None:
    table, rates = plane.table("replay"), []
    for _ in range(REPEATS + 1):  # The first uses up what was prefetched.
        start, batches = time.perf_counter(), 0
        while time.perf_counter() - start < SECONDS:
            table.sample()
            batches += 1
        rates.append(batches / (time.perf_counter() - start))
    (plane.output / "rates.json").write_text(json.dumps(rates[1:]))


def _misstated(errors: dict[str, float]) -> str:
    fabric = yaml.safe_load(Path("fabric.yaml").read_text())
    kinds = {host: json.loads(json.dumps(kind)) for kind in fabric["node_types"] for host in kind["hosts"]}
    for host, kind in kinds.items():
        kind |= {"name": host, "hosts": [host]}
        for link in kind["links"]:
            for rate in link["paths"].values() if link["between"] == ["nic*", "network"] else ():
                rate["bandwidth"] *= errors.get(host, 1)
    Path("used.yaml").write_text(yaml.safe_dump(fabric | {"node_types": list(kinds.values())}))
    return "used.yaml"


def _on_the_cluster() -> None:
    subprocess.run([*SRUN, *CONDUIT, "probe"], check=True)
    table = {
        "capacity": ROWS,
        "batch_size": BATCH,
        "fields": WIDE.spec,
        "limiter": {"kind": "min_size", "n": ROWS},
    }
    roles = {
        f"{role}s": {"count": count, "run": f"perf.placement:{role}"}
        for role, count in [("actor", 2), ("learner", 1)]
    }
    Path("job.yaml").write_text(json.dumps({"output": "output", "tables": {"replay": table}, **roles}))
    results = {}
    for arm, (overrides, errors) in ARMS.items():
        job = ["job.yaml", f"fabric={_misstated(errors) if errors else 'fabric.yaml'}", *overrides]
        subprocess.run([*SRUN, *CONDUIT, "launch", *job], check=True)
        plan = json.loads(
            subprocess.run([*CONDUIT, "plan", *job, "--json"], check=True, capture_output=True).stdout
        )
        results[arm] = plan | {"rates": json.loads(Path("output/rates.json").read_text())}
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    _on_the_cluster()
