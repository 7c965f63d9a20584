"""Each agent learns, and every shipped job file makes a plan."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest
from job_harness import HERE, LAUNCH

from conduit_hpc import cli

ROOT = HERE.parent.parent
SIMULATORS = {"dqn_atari": "ale_py", "sac_mujoco": "mujoco", "ppo_metaworld": "metaworld"}
TWO_LEARNERS = ["learners.count=2", "actors.count=2"]


def mimic(table):
    return [f"{key}.env.id=job_envs:Mimic-v0" for key in ("params", f"tables.{table}")]


def best_mean_return(job):
    entries = [json.loads(line)["scalars"] for line in (job.succeed().output / "metrics.jsonl").open()]
    return max([entry["mean_return"] for entry in entries if "mean_return" in entry][40:])


@pytest.mark.parametrize(
    ("name", "overrides", "least"),
    [
        (
            "dqn_cartpole",
            [*TWO_LEARNERS, "params.target_return=100", "tables.replay.sampler=prioritized"],
            100,
        ),
        (
            "sac_pendulum",
            [
                *TWO_LEARNERS,
                *mimic("replay"),
                "params={env: {id: 'job_envs:Mimic-v0'}, steps: 3000, hidden: [32], lr: 1e-2}",
            ],
            -2.5,
        ),
        (
            "ppo_cartpole",
            [
                *TWO_LEARNERS,
                "params.steps=16_000",
                "params.envs=4",
                "params.anneal=false",
                "tables.rollouts.batch_size=128",
            ],
            120,
        ),
        (
            "ppo_cartpole",
            [*mimic("rollouts"), "params.steps=12_000", "params.gamma=0.1", "params.lr=1e-2"],
            -2.5,
        ),
    ],
    ids=["DQN", "SAC", "discrete PPO", "continuous PPO"],
)
def test_an_agent_learns(launch, device, name, overrides, least):
    job = launch([*LAUNCH, name, "output=output", f"learners.device={device}", *overrides])
    assert best_mean_return(job) >= least and len(list(job.output.glob("*.pt"))) == 1


def test_grpos_reward_rises_across_a_restart(launch, tmp_path):
    pytest.importorskip("transformers")
    command = [*LAUNCH, "grpo_distilgpt2", f"output={tmp_path}/output", "resume=true"]
    launch([*command, "params.updates=3", "params.save_seconds=0"]).succeed()
    assert "resuming from" in launch([*command, f"resume={tmp_path}/output"]).succeed().text
    rewards = [json.loads(line)["scalars"]["reward"] for line in (tmp_path / "output/metrics.jsonl").open()]
    assert sum(rewards[:4]) / 4 < 0.2 and sum(rewards[-4:]) / 4 > 0.4, rewards
    assert (tmp_path / "output/trained.pt").stat().st_size > 1e6


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "configs").glob("*.yaml")))
def test_a_shipped_job_file_makes_a_plan(name, capsys):
    if name in SIMULATORS and not importlib.util.find_spec(SIMULATORS[name]):
        pytest.skip(f"needs {SIMULATORS[name]}")
    assert cli.main(["plan", name, "--fabric", "perlmutter", "--json"]) == 0
    (table,) = json.loads(capsys.readouterr().out)["tables"].values()
    assert table["row_bytes"] == pytest.approx(
        {"dqn_atari": 7070, "ppo_synthetic_openx": 248_000, "grpo_distilgpt2": 832}.get(name, 200), abs=190
    )


@pytest.mark.host
def test_the_demo_passes_200_when_installed_from_a_git_url_outside_the_checkout(launch, tmp_path):
    """pip builds a wheel on the way."""
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("conduit_hpc", "configs", "slurm"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        site,
        f"git+{source.as_uri()}",
    ]
    for command in ([*git, "init"], [*git, "add", "."], [*git, "commit", "-m", "All"], install):
        subprocess.run(command, check=True, capture_output=True, timeout=200)
    for shipped in ("slurm/job.sbatch", "configs/fabrics/frontier.yaml", "memory/gather.cu"):
        assert (site / "conduit_hpc" / shipped).exists()
    command = [
        sys.executable,
        site / "bin" / "conduit",
        "launch",
        "dqn_cartpole",
        "output=output",
        "params.target_return=200",
    ]
    assert best_mean_return(launch(command, env={"PYTHONPATH": str(site)})) >= 200
    assert list(site.glob("conduit_hpc/agents/__pycache__/dqn*")) and list(site.glob("**/*.nbi"))
