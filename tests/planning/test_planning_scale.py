"""The scaling study's jobs, and what a round costs an owner as the job grows."""

import subprocess
import sys

from conduit_hpc.config import load_fabric
from perf import ROOT
from perf.scaling import model, workload
from perf.scaling.rounds import Planner


def test_no_owners_memory_or_messages_grow_faster_than_the_owners():
    few, many = (
        Planner(model.plan_of(workload.job("weak", gpus), load_fabric("frontier"), gpus // 8), 3, offered=64)
        for gpus in (64, 1024)
    )
    assert len(many.records) == 1024 and many.records.nbytes == 16 * few.records.nbytes
    assert many.peak_bytes() < 17 * few.peak_bytes() and many.most_pieces() <= 3 * few.most_pieces()


def test_one_command_writes_the_jobs_for_a_site(tmp_path):
    command = ["jobs", "--site", "perlmutter", "--account", "m1", "--gpus", "8", "1024", "--folder", tmp_path]
    subprocess.run([sys.executable, "-m", "perf.scaling", *command], cwd=ROOT, check=True, timeout=200)
    script = (tmp_path / "strong-1024" / "job.sbatch").read_text()
    assert "--nodes=256\n" in script and "--ntasks=4096\n" in script and len(list(tmp_path.iterdir())) == 4
