"""Suite `commands`: how long each command takes, from a new process with warm caches."""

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
from perf.report import show, spread, verdict

FIRST_BATCH = "launch, to the first batch"
TARGETS = {"--help": 0.3, FIRST_BATCH: 5.0}  # seconds
AGENT = """
import time

def actor(plane):
    plane.table("replay").extend({"x": range(1000)})

def learner(plane):
    plane.table("replay").sample()
    print(time.time())
    plane.checkpoint({})
"""


def _seconds(arguments: list[Any]) -> float:
    """To the time that it prints, or else to its end."""
    start, command = time.time(), [Path(sys.executable).with_name("conduit"), *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
    return (float(done.stdout) if arguments[0] == "launch" else time.time()) - start


def run(options: Options) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        job, output = Path(folder, "job.yaml"), Path(folder, "output")
        roles = {f"{role}s": {"count": 1, "run": f"first_batch:{role}"} for role in ("actor", "learner")}
        Path(folder, "first_batch.py").write_text(AGENT)
        tables = {"replay": {"capacity": 1_000_000, "batch_size": 256, "fields": {"x": {"dtype": "int64"}}}}
        job.write_text(yaml.safe_dump(roles | {"output": str(output), "tables": tables}))
        many = ["actors.count=2048", "learners.count=1024"]
        commands = {
            "--help": ["--help"],
            FIRST_BATCH: ["launch", job],
            "plan, 1,024 GPUs": ["plan", job, *many, "--fabric", "frontier", "--nodes", "128", "--json"],
            "sbatch": ["sbatch", job, "resume=true", "--site", "generic", "--nodes", "1"],
            "inspect": ["inspect", output],
            "report": ["report", output],
            "probe": ["probe", Path(folder, "fabric.yaml")],
            "doctor": ["doctor"],
        }
        seconds = {
            name: [_seconds(its) for _ in range(options.repeats + 1)][1:] for name, its in commands.items()
        }
    rows = [
        [
            name,
            spread(its),
            *([f"{TARGETS[name]:g}", verdict(median(its) < TARGETS[name])] if name in TARGETS else []),
        ]
        for name, its in seconds.items()
    ]
    show("Commands: seconds", ["conduit", "", "target", ""], rows)
    return {"commands": seconds}
