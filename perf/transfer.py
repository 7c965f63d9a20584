"""Suite `transfer`: delivery between two nodes, against a bare mpi4py transfer of the same bytes.

MPICH treats this machine as two nodes joined by TCP. All rows are on one, and the learner is on the other.
As a script, this is the job and the bare transfer in one launch, so that they take turns.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from perf import ROOT
from perf.contenders import OURS
from perf.options import Options
from perf.report import Metric, show_comparisons
from perf.timing import Timing, alternate, time_calls
from perf.workloads import BATCH, WORKLOADS

TWO_NODES = {
    "MPIR_CVAR_NUM_CLIQUES": "2",
    "MPIR_CVAR_CLIQUES_BY_BLOCK": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
WIDE = WORKLOADS["wide"]
BYTES = BATCH * WIDE.row_bytes
METRIC = Metric("MB a second", {"wide": 0.8}, lambda timing: BYTES / timing.mean_us, True)
ROWS = 1024


def run(options: Options) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        mpiexec = Path(sys.executable).with_name("mpiexec")
        command = [
            mpiexec,
            "-n",
            "4",
            sys.executable,
            "-m",
            __name__,
            folder,
            str(options.repeats),
            str(4 * options.seconds),
        ]
        subprocess.run(command, cwd=ROOT, env=os.environ | TWO_NODES, check=True, timeout=600)
        turns = json.loads(Path(folder, "timings.json").read_text())
        owners = json.loads(Path(folder, "traffic.json").read_text())["replay"]
    if owners[0]["rows"] or not owners[0]["rma_bytes"]:
        raise RuntimeError(f"the batches did not cross between the nodes: {owners}")
    comparison = METRIC.compare(
        WIDE.name, {name: [Timing(**t) for t in timings] for name, timings in turns.items()}
    )
    show_comparisons("Delivery between two nodes, over TCP", [comparison])
    return {"comparison": comparison, "owners": owners}


def _actor(plane: Any) -> None:
    from mpi4py import MPI

    table, world, status = plane.table("replay"), MPI.COMM_WORLD, MPI.Status()
    for _ in range(ROWS // BATCH):
        table.extend(WIDE.rows(BATCH))
    table.flush()
    source = np.ones(BYTES, np.uint8)
    while plane.running:
        if world.Iprobe(status=status):
            while world.recv(source=status.source):
                world.Send(source, status.source)
        time.sleep(0.02)


def _learner(repeats: int, seconds: float, plane: Any) -> None:
    from mpi4py import MPI

    table, world, target = plane.table("replay"), MPI.COMM_WORLD, np.ones(BYTES, np.uint8)
    actor = world.size - 1

    def receive() -> None:
        world.send(True, actor)
        world.Recv(target, actor)

    def bare(seconds: float) -> Timing:
        time.sleep(0.3)  # The owners top up the learner's slots.
        timing = time_calls(receive, seconds)
        world.send(False, actor)
        return timing

    def ours(seconds: float) -> Timing:
        for _ in range(10):  # uses up what was prefetched
            table.sample()
        return time_calls(table.sample, seconds)

    timings = alternate({OURS: ours, "bare": bare}, repeats, seconds)
    (plane.output / "timings.json").write_text(json.dumps(timings, default=asdict))


if __name__ == "__main__":
    import conduit_hpc as conduit

    folder, repeats, seconds = sys.argv[1:]
    table = {
        "capacity": ROWS,
        "split": [[0, 0], [0, 1]],
        "batch_size": BATCH,
        "fields": WIDE.spec,
        "limiter": conduit.MinSize(ROWS),
    }
    job = {
        "placement": {"rows": "even"},
        "output": folder,
        "learners": {"device": "cpu"},
        "tables": {"replay": table},
    }
    conduit.run(job, actor=_actor, learner=partial(_learner, int(repeats), float(seconds)))
