"""Job scripts, on paper for every site and on a real cluster for the generic one, and `conduit doctor`."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time

import pytest
from job_harness import HERE, LAUNCH, need, save

from conduit_hpc import cli

ROOT = HERE.parent.parent
CONDUIT = [sys.executable, "-m", "conduit_hpc.cli"]
SITES = sorted(path.stem for path in (ROOT / "slurm" / "sites").glob("*.yaml"))
AWKWARD = "a b'c\"$(touch owned)`touch owned`;#é%j"


@pytest.fixture
def render(capsys, tmp_path, monkeypatch):
    """The script, or the refusal."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, job="dqn_cartpole", site="generic"):
        status = cli.main(["sbatch", job, "--site", site, *arguments])
        return capsys.readouterr()[status > 0]

    return run


@pytest.mark.parametrize("site", SITES)
def test_every_sites_script_passes_shellcheck(render, site):
    need(shutil.which("shellcheck"), "shellcheck")
    sizes = [
        "learners.count=8",
        "learners.device=auto",
        "actors.count=6",
        "tables.replay.limiter.tolerance=1e5",
    ]
    script = render("--nodes", "2", "--account", "my project", f"params.note={AWKWARD}", *sizes, site=site)
    owners = 2 if site == "generic" else 8
    assert f"--ntasks={14 + owners}\n" in script and ("--gpu-bind=none" in script) == (site != "generic")
    checked = subprocess.run(
        ["shellcheck", "-", ROOT / "slurm/job.sbatch"], input=script, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout


def test_users_values_stay_text(render, tmp_path):
    """srun is a stand-in here, which notes its arguments."""
    (srun := tmp_path / "srun").write_text('#!/bin/bash\nprintf "%s\\n" "$@" >arguments\n')
    srun.chmod(0o700)
    script = render(f"output={AWKWARD}", f"params.note={AWKWARD}", "--account", AWKWARD)
    slurm = {
        "SLURM_JOB_ID": "1",
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_CPUS_ON_NODE": "8",
        "SLURM_RESTART_COUNT": "1",
    }
    launching = script[: script.index("if ((!cancelled))")]
    subprocess.run(
        ["bash", "-c", launching], env=slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, check=True
    )
    assert (tmp_path / "arguments").read_text().splitlines()[-4:] == [
        f"params.note={AWKWARD}",
        f"output={tmp_path / AWKWARD}",
        f"fabric={tmp_path / AWKWARD}/fabric.yaml",
        "resume=true",
    ]
    assert not (tmp_path / "owned").exists()
    assert f"--account={AWKWARD}" in [
        shlex.split(line)[1] for line in script.splitlines() if line.startswith("#SBATCH")
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--account", "a\nreboot"],
        ["--time", "1\r"],
        ["--partition", "a\\"],
        ["--option", "qos=a\nb"],
        ["output=a\nb"],
        ["params.x='a\nb'"],
    ],
)
def test_a_value_that_could_add_a_line_is_refused(render, arguments):
    assert render(*arguments).startswith("conduit: ")


def test_a_job_does_not_start_in_the_output_of_another(render, tmp_path):
    """In the stand-in for squeue, job 1 is still there."""
    for name, body in {"srun": "true", "squeue": '[[ "$*" == *--jobs=1 ]] && echo 1'}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o700)

    def start(script, number):
        slurm = {"SLURM_JOB_ID": str(number), "SLURM_JOB_NUM_NODES": "1", "SLURM_CPUS_ON_NODE": "8"}
        env = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        done = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 2 * bool(done.stderr)
        return done.stderr

    shared, later, resuming = render("output=a"), render("output=b"), render("output=b", "resume=true")
    assert not start(shared, 7) and not start(shared, 1) and "job 1 writes to" in start(shared, 2)
    (tmp_path / "b" / "checkpoints" / "000001").mkdir(parents=True)
    assert "earlier run's checkpoints" in start(later, 3) and not start(resuming, 4)


def test_a_new_site_is_one_file_and_a_job_that_cannot_run_is_refused(render, tmp_path):
    (tmp_path / "ours.yaml").write_text(
        "gpus: 2\nmpi: pmix\ndirectives: {qos: long}\nenvironment: {A: 1}\nsetup: [module load x]"
    )
    script = render("--option", "qos=debug", site="ours.yaml")
    assert all(line in script for line in ["--qos=debug\n", "export A=1\n", "\nmodule load x\n", ":-pmix}"])
    assert "the shipped ones are dgx-a100, frontier" in render(site="summit")
    assert "capacity" in render("tables.rollouts.capacity=2e9", job="ppo_synthetic_openx", site="perlmutter")
    (tmp_path / "old" / "checkpoints" / "000001").mkdir(parents=True)
    assert "resume=true" in render("output=old") and render("output=old", "resume=true").startswith("#!")


SIGNALLING = """
job=$("$@" --submit | awk '{print $4}')
until grep -qs '"steps": [2-9][0-9][0-9][0-9]' output/metrics.jsonl; do sleep 0.1; done
scancel --signal=USR1 "$job"
while [ -n "$(squeue --noheader)" ]; do sleep 0.3; done
cat "slurm-$job.out"
scontrol show job "$job"
"""


@pytest.mark.host
def test_a_submitted_job_trains_on_two_nodes_and_at_a_signal_saves_requeues_and_finishes(on_slurm, tmp_path):
    sbatch = [
        "env",
        "NUMBA_CACHE_DIR=",
        *CONDUIT,
        "sbatch",
    ]  # Compiling on each node would take minutes here.
    overrides = [
        "output=output",
        "actors.count=2",
        "params.steps=14_000",
        "params.target_return=1e9",
        "placement.rows=even",
    ]
    job = on_slurm(
        "bash", "-c", SIGNALLING, "-", *sbatch, "dqn_cartpole", "--site=generic", "--nodes=2", *overrides
    ).succeed()
    assert "JobState=COMPLETED" in job.text and "Restarts=1" in job.text and "resuming from" in job.text, (
        job.text
    )
    assert job.text.count("2 actors, 1 learner, 2 owners, 2 nodes") == 2
    logged = [json.loads(line)["scalars"] for line in (job.output / "metrics.jsonl").open()]
    starts = [entry["steps"] for entry in logged if len(entry) == 1]
    assert starts[:2] == [0, 0] and 1500 < starts[2] == starts[3] < 12_000 < logged[-1]["steps"] <= 14_000
    assert max(entry.get("mean_return", 0) for entry in logged[100:]) > 80


def sample_for_ever(plane):
    plane.table("replay").add({"number": 1})
    for count, _ in enumerate(plane.table("replay")):
        if count == 10:
            save(plane, "ready", True)
        time.sleep(0.001)


def test_a_cut_link_ends_the_job_with_a_message(on_slurm, job_file):
    path = job_file(
        learner=sample_for_ever,
        learners=2,
        owners=2,
        owners_with={"timeout": 4},
        learners_with={"independent": True},
    )
    script = """
        "$@" &
        until [ -e output/ready.learner0.json ] && [ -e output/ready.learner1.json ]; do sleep 0.1; done
        bridge link set dev port1 isolated on && bridge link set dev port2 isolated on
        wait $!
    """
    job = on_slurm("bash", "-c", script, "-", "srun", "--mpi=pmi2", "-N2", "-n4", *LAUNCH, path)
    assert (
        job.wait() != 0
        and "has not heard from all other owners for 4 s, so a link or a node is down" in job.text
    ), job.text


def test_the_doctor_passes_this_machine(launch, device):
    text = launch([*CONDUIT, "doctor"]).succeed().text
    assert "ok      PMI            2 ranks" in text and "ok      Shared memory" in text
    assert ("ok      GPU IPC" in text) == (device == "cuda")


@pytest.mark.parametrize(
    ("env", "fault"),
    [
        ({"MPI4PY_LIBMPI": "/absent/libmpi.so", "MPI4PY_MPIABI": ""}, "FAULT   MPI library"),
        ({"MPIEXEC": "lone-launcher"}, "FAULT   PMI"),
    ],
)
def test_the_doctor_names_a_fault_and_its_fix(launch, tmp_path, env, fault):
    (launcher := tmp_path / "lone-launcher").write_text('#!/bin/bash\nshift 2\nexec "$@"\n')
    launcher.chmod(0o700)
    job = launch([*CONDUIT, "doctor"], env=env | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert job.wait() == 1 and "Fix: " in job.text[job.text.index(fault) :], job.text
