"""What users get wrong in scripts, with `Record` and with the shipped agents, and what they are told."""

import importlib
import sys
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from job_harness import HERE, NUMBERS

import conduit_hpc as conduit
from conduit_hpc import config
from conduit_hpc.agents import dqn, ppo, sac
from conduit_hpc.agents.training import read_params
from conduit_hpc.observe.totals import Totals

SCRIPT = """
import gymnasium
import conduit_hpc as conduit

class Mine(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(7)

def learner(plane):
    raise ValueError(f"{gymnasium.make('Mine-v0').action_space} is all")  # the line to show

gymnasium.register("Mine-v0", Mine)
table = {"env": "Mine-v0", "capacity": 8, "batch_size": 1}
conduit.run({"learners": {"device": "cpu"}, "tables": {"replay": table}}, learner=learner)
"""


def test_ranks_know_a_scripts_environment_and_show_its_lines(launch, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    job = launch([sys.executable, script])
    assert job.wait() == 1 and "ValueError: Discrete(7) is all" in job.text, job.text
    assert f'File "{script}", line 9, in learner' in job.text and "# the line to show" in job.text


def test_a_function_whose_outer_variable_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"_thread\.lock.*make it inside the function"):
        conduit.run({"tables": {"replay": NUMBERS}}, learner=lambda plane: lock.acquire())


def test_record_is_not_misled_by_metadata_that_another_vector_has_changed(make_table):
    env = gymnasium.make_vec("CartPole-v1", 2, "sync", vector_kwargs={"autoreset_mode": "SameStep"})
    env.metadata = env.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}  # as Gymnasium 1.2 does
    env = conduit.Record(gymnasium.vector.VectorWrapper(env), table := make_table(100))
    env.reset(seed=0)
    for _ in range(50):
        env.step(np.zeros(2, int))
    batch = table.sample(1000)
    assert len(table) == 100 and batch["terminated"].any()
    assert (batch["next_obs"] - batch["obs"]).abs().max() < 0.5


@pytest.mark.parametrize(("resets", "rows"), [(False, 3), (True, 6)])
def test_record_refuses_steps_that_no_reset_came_before(make_table, resets, rows):
    env = gymnasium.make("Pendulum-v1", max_episode_steps=3)
    env = conduit.Record(gymnasium.wrappers.Autoreset(env) if resets else env, table := make_table(10))
    env.reset()
    with nullcontext() if resets else pytest.raises(RuntimeError, match=r"call reset\(\)"):
        for _ in range(7):
            env.step(env.action_space.sample())
    assert len(table) == rows


@pytest.mark.parametrize("name", ["terminated", "truncated", "done"])
def test_an_ending_that_only_a_field_tells_of_is_refused(make_table, name):
    table = make_table(20, view=conduit.Transitions())
    step = {"obs": np.zeros(2), "reward": np.zeros(2), name: np.array([False, True])}
    for write in (table.writer(2).add, table.writer().extend):
        before = len(table)
        with pytest.raises(ValueError, match=f"field '{name}' is true"):
            write(step)
        assert len(table) == before
    table.writer(2).add(step, terminated=step[name])
    table.writer(2).add(step, mask=~step[name])
    table.writer().extend(step, terminated=True)
    assert len(table) == 5


def test_stale_rows_are_blamed_before_the_actors():
    table = {"inserted": 100, "dropped": 90}
    counters = [
        {"source": "learner 0", "seconds": 10, "blocked": {"rows": 9}, "calls": {"sample": 9}},
        {"source": "owner 0", "seconds": 10, "tables": {"rollouts": table}},
    ]
    assert "90% of the rows are dropped" in Totals(counters).bottleneck()
    table["dropped"] = 10
    assert "raise actors.count" in Totals(counters).bottleneck()


def test_record_refuses_a_tables_name():
    with pytest.raises(TypeError, match=r"plane\.table\(name\), not str"):
        conduit.Record(gymnasium.make("CartPole-v1"), "replay")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("params.learning_rate=1e-4", "params.learning_rate is unknown: this agent takes env, steps, .*lr"),
        ("params.hidden=64", "params.hidden: .*list"),
        ("params.steps=0.5", "params.steps: .*integer"),
        ("params.env=CartPole-v1", "params.env: .*dictionary"),
        ("params={env: {id: CartPole-v1}}", "params.steps: .*required"),
    ],
)
def test_an_agent_names_the_setting_that_is_wrong(override, message):
    job, _ = config.load("dqn_cartpole", [override])
    with pytest.raises(ValueError, match=message):
        dqn.actor(SimpleNamespace(params=job.params))


@pytest.mark.parametrize(
    "path", sorted(HERE.parent.parent.glob("configs/*.yaml")), ids=lambda path: path.stem
)
def test_a_shipped_job_files_settings_are_taken_as_they_are(path):
    if path.stem.startswith("grpo"):
        pytest.importorskip("transformers")
    job, _ = config.load(path)
    settings = importlib.import_module(job.learners.run.partition(":")[0]).Settings
    assert read_params(settings, job) == settings(**job.params)


@pytest.mark.parametrize(
    ("make", "actions"),
    [
        (lambda env: dqn.q_network(env, dqn.Settings({}, 1)), spaces.Box(-1, 1, (1,))),
        (lambda env: dqn.q_network(env, dqn.Settings({}, 1)), spaces.Discrete(3, start=-1)),
        (lambda env: sac.Policy(env, []), spaces.Discrete(2)),
        (lambda env: ppo.Agent(env.observation_space, env.action_space, []), spaces.MultiDiscrete([2, 2])),
    ],
    ids=["DQN", "DQN from -1", "SAC", "PPO"],
)
def test_an_agent_refuses_actions_that_it_cannot_take(make, actions):
    with pytest.raises(TypeError, match="this agent takes actions from"):
        make(SimpleNamespace(observation_space=spaces.Box(-1, 1, (2,)), action_space=actions))
