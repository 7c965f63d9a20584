"""The programs in examples/, at a small size."""

import importlib
import json

import pytest
import torch
from job_harness import HERE, LAUNCH

from conduit_hpc import Table

EXAMPLES = HERE.parent.parent / "examples"


@pytest.fixture
def example(monkeypatch):
    """Imports one. It gets one thread, since a team is slow on busy cores, and a random stream of its own."""
    monkeypatch.syspath_prepend(EXAMPLES)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng():
        yield importlib.import_module
    torch.set_num_threads(threads)


@pytest.fixture
def logged(launch, device):
    """Runs a job file, and returns a function from a scalar's name to its values, by their source."""

    def run(name, *overrides):
        job = launch([*LAUNCH, EXAMPLES / name, "output=output", f"learners.device={device}", *overrides])
        entries = list(map(json.loads, (job.succeed().output / "metrics.jsonl").read_text().splitlines()))

        def values(source, scalar):
            return [e["scalars"][scalar] for e in entries if e["source"] == source and scalar in e["scalars"]]

        return values

    return run


def mean(values):
    return sum(values) / len(values)


def test_apex_starts_from_the_actors_priorities_and_learns(logged):
    values = logged("apex.yaml", "actors.count=1", "params.updates=800")
    assert values("learner 0", "least_weight")[0] < 0.9999  # The first batch comes before any update.
    returns = values("actor 0", "episode_return")
    assert mean(returns[-20:]) > 3 * mean(returns[:20])


def test_ppos_learners_share_each_generation_and_keep_the_same_weights(logged):
    values = logged("sync_ppo.yaml", "actors.count=1", "learners.count=2", "params.generations=8")
    assert values("learner 0", "rows") == values("learner 1", "rows") == [4 * 1024 / 2] * 8
    assert values("learner 0", "norm") == values("learner 1", "norm")
    returns = values("actor 0", "episode_return")
    assert mean(returns[-20:]) > 2 * mean(returns[:20])


def test_sac_swings_up_with_the_help_of_good_demonstrations(example, tmp_path):
    sac, path = example("sac_demos"), tmp_path / "demos.h5"
    sac.demonstrate(path, episodes=20)
    demos = Table.load(path)
    assert len(demos) == 4000 and demos.sample(1000)["obs"][:, 0].median() > 0.99  # mostly upright
    assert mean(sac.train(path, episodes=10)[-3:]) > -600  # Acting at random gets about -1200.


def test_the_recurrent_agent_remembers(example):
    assert example("recurrent").train(steps=200)[-1] > 0.9


def test_the_pucks_of_4096_environments_get_to_the_middle(example):
    rewards = example("torch_simulator").train(steps=300)
    assert mean(rewards[:50]) < 0.7 and mean(rewards[-50:]) > 0.9


def test_the_list_has_every_example():
    listed, programs = (EXAMPLES / "README.md").read_text(), [path.name for path in EXAMPLES.glob("*.py")]
    assert programs and [name for name in programs if f"]({name})" not in listed] == []
