"""The ways to start a job, and the jobs that are refused once their ranks are up."""

import os
import shutil
import socket
import sys

import pytest
import torch
from job_harness import LAUNCH, NUMBERS, need, on, save

SCRIPT = """
import os, torch._dynamo  # as a script that has made an optimizer has
import conduit_hpc as conduit
from job_harness import NUMBERS, save

def main(factor):
    def actor(plane):
        weights = {{}}
        plane.pull_weights(weights, min_version=1)
        plane.table("queue").extend({{"number": torch.arange(6) * weights["factor"]}})

    def learner(plane):
        versions = [plane.pull_weights({{}}), plane.push_weights({{"factor": torch.tensor(factor)}})]
        save(plane, "seen", [versions, [batch["number"].tolist() for batch in plane.table("queue")]])

    tables = {{"queue": NUMBERS | {{"sampler": conduit.Fifo()}}}}
    config = {{"output": "output", "learners": {{"device": "{device}"}}, "tables": tables}}
    conduit.run(config, actor=actor, learner=learner)
    open(f"output/returned.{{os.getpid()}}", "w").close()

main(10)
"""


@pytest.mark.parametrize("ranks", [None, 3], ids=["bare", "under mpiexec"])
def test_run_takes_a_scripts_closures_and_returns(launch, tmp_path, device, ranks):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(device=device))
    job = launch([*(on(ranks) if ranks else []), sys.executable, script], cold=True).succeed()
    assert job.wait_for("seen.learner0") == [[[0, 1], [[0, 10, 20, 30], [40, 50]]]]
    assert len(list(job.output.glob("returned.*"))) == (ranks or 1)
    assert "leaked" not in job.text


def test_a_module_beside_the_job_file_runs_with_the_overrides(launch, job_file, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def learn(plane):\n    print('got', plane.params, plane.output.name)\n"
    )
    overrides = ["learners.run=mine:learn", "params.rate=3e-4", "params.steps=1e6", "output=a b"]
    job = launch([*LAUNCH, job_file(), *overrides]).succeed()
    assert "got {'rate': 0.0003, 'steps': 1000000} a b" in job.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["learners.count=3"], "pass -n 4"),
        (["tables.replay.capacty=9"], "unknown key 'tables.replay.capacty' (did you mean capacity?)"),
        (["learners.run=absent:learn"], "learners.run: no module 'absent'"),
        (
            ["tables.replay.capacity=2e9", "tables.replay.fields.number.shape=[9000]"],
            "tables.replay.capacity",
        ),
    ],
    ids=["wrong rank count", "unknown key", "no such module", "too big for memory"],
)
def test_one_rank_says_why_a_job_cannot_start(launch, job_file, overrides, message):
    job = launch([*on(2), *LAUNCH, job_file(), *overrides])
    assert message in job.refusal() and not job.output.exists()


SMOKE_TABLES = {
    "queue": NUMBERS | {"sampler": "fifo", "capacity": 16},
    "replay": NUMBERS | {"fields": {"image": {"shape": [40_000], "dtype": "uint8"}}},
}


def smoke_actor(plane):
    weights = {}
    plane.pull_weights(weights, min_version=1)
    for number in range(10):
        plane.table("replay").add({"image": torch.full([40_000], number, dtype=torch.uint8)})
    plane.table("replay").flush()
    plane.table("queue").extend({"number": torch.arange(100) + weights["first"]})


def smoke_learner(plane):
    from mpi4py import MPI

    plane.push_weights({"first": torch.tensor(500)})
    numbers = [number for batch in plane.table("queue") for number in batch["number"].tolist()]
    images = torch.cat([plane.table("replay").sample()["image"] for _ in range(40)])
    assert (images == images[:, :1]).all()
    torch.distributed.all_reduce(total := torch.tensor(len(numbers)))
    seen = {"numbers": numbers, "images": images[:, 0].tolist(), "total": total.item()}
    save(plane, "smoke", seen | {"host": socket.gethostname(), "mpi": MPI.get_vendor()[0]})


SMOKE = {"actor": smoke_actor, "learner": smoke_learner, "learners": 2, "owners": 2, "tables": SMOKE_TABLES}


def smoke_results(job):
    one, other = job.succeed().wait_for("smoke.learner0", "smoke.learner1")
    assert sorted(one["numbers"] + other["numbers"]) == list(range(500, 600))
    assert set(one["images"] + other["images"]) == set(range(10)) and one["total"] == other["total"] == 100
    return one, other


def test_a_job_runs_on_open_mpi(launch, job_file):
    need(shutil.which("mpiexec.openmpi"), "Open MPI")
    job = launch([*LAUNCH, job_file(**SMOKE)], env={"MPI4PY_MPIABI": "openmpi", "MPIEXEC": "mpiexec.openmpi"})
    assert smoke_results(job)[0]["mpi"] == "Open MPI"


def vanish(plane):
    save(plane, "vanishing", True)
    os._exit(0)


class TestSlurm:
    @pytest.fixture
    def srun(self, on_slurm):
        return lambda *arguments: on_slurm("srun", *arguments)

    def test_a_job_runs_on_two_nodes(self, srun, job_file):
        job = srun("--mpi=pmi2", "-N2", "-n5", "-mcyclic", *LAUNCH, job_file(**SMOKE))
        assert {learner["host"] for learner in smoke_results(job)} == {"node1", "node2"}

    def test_worlds_of_one_are_caught_and_the_fix_is_named(self, srun, job_file):
        message = srun("-N2", "-n5", *LAUNCH, job_file(**SMOKE)).refusal()
        assert "5 tasks started as separate MPI worlds of one" in message and "--mpi=pmi2" in message

    def test_a_rank_that_exits_without_a_word_fails_the_job(self, srun, job_file):
        job = srun("--mpi=pmi2", "-N2", "-n3", *LAUNCH, job_file(learner=vanish, owners=2))
        job.wait_for("vanishing.learner0")
        assert job.wait() != 0 and "learner 0 (process" in job.text, job.text
