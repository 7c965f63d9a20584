"""The adapter and Stable-Baselines3's own buffers get the same calls, and must give the same results."""

import copy
import pickle
from operator import setitem
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from conduit_hpc.integrations.sb3 import ReplayBuffer

BOX = spaces.Box(0, 9, (3,))
DICT = spaces.Dict(image=spaces.Box(0, 9, (2, 2), np.uint16), side=spaces.Discrete(2))
COMPACT = {"optimize_memory_usage": True, "handle_timeout_termination": False}
ARRAY_NAMES = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
STEP_COUNT = 8
CASES = {
    "box": (buffers.ReplayBuffer, BOX, {}),
    "discrete": (buffers.ReplayBuffer, spaces.Discrete(9), {"handle_timeout_termination": False}),
    "dict": (buffers.DictReplayBuffer, DICT, {}),
    "compact": (buffers.ReplayBuffer, BOX, COMPACT),
    "n_step": (buffers.NStepReplayBuffer, BOX, {"n_steps": 3, "gamma": 0.9}),
    "one_step_window": (buffers.NStepReplayBuffer, BOX, {"n_steps": 1, "gamma": 0.5}),
    "window_beyond_capacity": (buffers.NStepReplayBuffer, BOX, {"n_steps": 11}),
}


def create_buffers(case, device, env_count=2):
    stock_class, space, options = CASES[case]
    arguments = (STEP_COUNT * env_count, space, spaces.Discrete(5), device, env_count)
    return ReplayBuffer(*arguments, storage=device, **options), stock_class(*arguments, **options)


def add_random_steps(pair, step_count, random):
    env_count, space = pair[0].n_envs, pair[0].observation_space

    def create_obs(space):
        if isinstance(space, spaces.Dict):
            return {key: create_obs(member) for key, member in space.items()}
        return random.integers(0, 9, (env_count, *space.shape))

    for _ in range(step_count):
        infos = [{"TimeLimit.truncated": random.random() < 0.15} for _ in range(env_count)]
        step = (create_obs(space), create_obs(space), random.integers(0, 5, env_count))
        step += (random.normal(0, 20, env_count), random.random(env_count) < 0.25, infos)
        for buffer in pair:
            buffer.add(*copy.deepcopy(step))


def assert_same_arrays(adapter, stock):
    assert (adapter.pos, adapter.full) == (stock.pos, stock.full)
    for name in ARRAY_NAMES:
        assert hasattr(adapter, name) == hasattr(stock, name)
        actual, expected = getattr(adapter, name, {}), getattr(stock, name, {})
        for key in expected if isinstance(expected, dict) else [...]:
            np.testing.assert_array_equal(np.asarray(actual[key]), expected[key], strict=True)


def assert_same_samples(adapter, stock, env=None):
    samples = []
    for buffer in (adapter, stock):
        np.random.seed(5)
        samples.append((buffer.sample(40, env), np.random.random()))
    assert type(samples[0][0]) is type(samples[1][0])
    torch.testing.assert_close(*samples)


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_arrays_and_seeded_samples_match_at_every_step(case, env_count, device):
    pair, random = create_buffers(case, device, env_count), np.random.default_rng(0)
    assert_same_arrays(*pair)
    for _ in range(2 * STEP_COUNT + 3):
        add_random_steps(pair, 1, random)
        assert_same_arrays(*pair)
        assert_same_samples(*pair)
    restored = (pickle.loads(pickle.dumps(pair[0])), pair[1])
    add_random_steps(restored, 2, random)
    assert_same_arrays(*restored)
    for buffer in restored:
        buffer.reset()
    add_random_steps(restored, 3, random)
    assert_same_samples(*restored)
    assert len(restored[0].table) == 3 * env_count


def test_n_step_returns_sum_normalized_and_clipped_rewards(device):
    pair = create_buffers("n_step", device)
    add_random_steps(pair, 12, np.random.default_rng(1))
    env = VecNormalize(make_vec_env("Pendulum-v1"), clip_reward=5)
    env.obs_rms.mean += 2
    assert_same_samples(*pair, env)


def scale_rewards(buffer):
    buffer.rewards *= 2
    buffer.rewards[1:3] += 1
    np.clip(buffer.rewards, -5, 5, out=buffer.rewards)


def load_dataset(buffer):
    buffer.observations = np.arange(STEP_COUNT * 6, dtype=np.float32).reshape(STEP_COUNT, 2, 3)
    buffer.actions[:6] = 3
    buffer.pos = 6


MODIFICATIONS = {
    "element": lambda buffer: setitem(buffer.dones, (buffer.pos - 1, 0), True),
    "chained": lambda buffer: setitem(buffer.observations[1], (0, 2), 7),
    "negative": lambda buffer: setitem(buffer.actions, -1, 4),
    "unwritten": lambda buffer: setitem(buffer.observations, buffer.pos, 8),
    "fancy": lambda buffer: setitem(buffer.rewards, ([0, 2, 2], [1, 0, 1]), [1, 2, 3]),
    "mask": lambda buffer: setitem(buffer.rewards, buffer.rewards < 0, 0),
    "fill": lambda buffer: buffer.actions.fill(1),
    "at": lambda buffer: np.add.at(buffer.rewards, [0, 0], 1),
    "rewind": lambda buffer: setattr(buffer, "pos", 1),
    "full": lambda buffer: setattr(buffer, "full", True),
    "in_place": scale_rewards,
    "dataset": load_dataset,
}


@pytest.mark.parametrize("case", ["box", "compact"])
@pytest.mark.parametrize("step_count", [3, 11])
@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_assignments_take_effect(modification, step_count, case, device):
    pair, random = create_buffers(case, device), np.random.default_rng(2)
    add_random_steps(pair, step_count, random)
    for buffer in pair:
        MODIFICATIONS[modification](buffer)
    for later_step_count in (0, 1, STEP_COUNT):
        add_random_steps(pair, later_step_count, random)
        assert_same_arrays(*pair)
        assert_same_samples(*pair)


def test_arrays_can_be_read_as_numpy_arrays_and_no_write_is_lost(device):
    adapter, stock = pair = create_buffers("dict", device)
    add_random_steps(pair, 5, np.random.default_rng(3))
    for buffer in pair:
        buffer.observations["side"] = np.ones((STEP_COUNT, 2, 1), np.int64)
    assert_same_arrays(adapter, stock)
    for index in (
        2,
        -1,
        np.s_[::-2],
        np.s_[..., 1],
        np.s_[[3, 1], :, [0, 1]],
        np.s_[None, 1],
        np.s_[4:2],
        [],
    ):
        np.testing.assert_array_equal(
            adapter.observations["image"][index], stock.observations["image"][index]
        )
    assert adapter.rewards.mean() == stock.rewards.mean() and adapter.actions.nbytes == stock.actions.nbytes
    assert type(copy.deepcopy(adapter.observations)["side"]) is np.ndarray
    with pytest.raises(IndexError):
        adapter.rewards[STEP_COUNT]
    for view in (adapter.rewards.reshape(-1), adapter.rewards[:2][0], np.asarray(adapter.rewards)):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1
    adapter.rewards[:2].copy()[0] = 1
    assert_same_arrays(adapter, stock)


def test_add_casts_and_broadcasts_as_the_stock_buffer_does(device):
    adapter, stock = pair = create_buffers("box", device, env_count=1)
    for buffer in pair:
        buffer.add(np.ones(3), [1, 2, 3], np.array(2.7), 1, False, [{}])
        buffer.add(5, np.ones((1, 1, 3)), np.int8(1), np.ones((1, 1)), 0.5, [{"TimeLimit.truncated": True}])
    with pytest.raises(ValueError, match="next_obs has shape"):
        adapter.add(np.ones(3), np.ones(4), np.array(1), 0, False, [{}])
    assert_same_arrays(adapter, stock)
    assert_same_samples(adapter, stock)


@pytest.mark.filterwarnings("ignore:.*n_steps=3")
@pytest.mark.parametrize(
    ("model_class", "env", "options"),
    [
        (SAC, "Pendulum-v1", {}),
        (DQN, "CartPole-v1", {"n_steps": 3, "gamma": 0.9}),
        (
            DQN,
            "CartPole-v1",
            {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
        ),
    ],
)
def test_a_seeded_model_learns_the_same_weights(model_class, env, options):
    weights = []
    for buffer_class in (ReplayBuffer, None):
        model = model_class(
            "MlpPolicy",
            make_vec_env(env, 2),
            buffer_size=30,
            learning_starts=20,
            batch_size=8,
            replay_buffer_class=buffer_class,
            policy_kwargs={"net_arch": [8]},
            seed=0,
            device="cpu",
            **copy.deepcopy(options),
        )
        model.set_random_seed(1)
        weights.append(model.learn(50).policy.state_dict())
        assert model._n_updates > 0
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_pickle_of_version_1_loads():
    """It has 6 steps of 2 environments in a ring of 4. Step 5 terminates one and truncates the other."""
    buffer = pickle.loads((Path(__file__).parent / "version_1/sb3.pkl").read_bytes())
    assert buffer.rewards[:, 0].tolist() == [4, 5, 2, 3] and buffer.dones[1].tolist() == [1, 0]
    buffer.add(np.ones((2, 3)), np.ones((2, 3)), np.ones(2), np.full(2, 6), np.zeros(2), [{}, {}])
    assert buffer.rewards[:, 1].tolist() == [4, 5, 6, 3]
    assert set(buffer.sample(200).rewards.ravel().tolist()) == {3, 4, 5, 6}


def test_an_in_place_operator_on_an_old_slice_keeps_newer_steps():
    buffer = ReplayBuffer(1, spaces.Discrete(2), spaces.Discrete(2), "cpu")
    rewards = buffer.rewards[:]
    buffer.add(np.zeros(1), np.zeros(1), np.zeros(1), np.array([3.0]), np.zeros(1), [{}])
    rewards *= 2
    assert buffer.rewards[0, 0] == 6
