import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from table.helpers import map_leaves

from conduit_hpc.integrations.sb3 import ReplayBuffer


def with_dict_observations():
    env = gymnasium.make("Pendulum-v1", max_episode_steps=7)
    space = spaces.Dict(state=env.observation_space, side=spaces.Discrete(2))
    return wrappers.TransformObservation(env, lambda obs: {"state": obs, "side": int(obs[0] > 0)}, space)


def as_rows(samples):
    columns = [map_leaves(torch.Tensor.tolist, column) for column in samples[:5]]
    leaves = [
        leaf for column in columns for leaf in (column.values() if isinstance(column, dict) else [column])
    ]
    kinds = [map_leaves(lambda tensor: (tensor.dtype, tensor.shape[1:]), column) for column in samples[:5]]
    return type(samples), kinds, set(map(repr, zip(*leaves, strict=True)))


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize(
    ("env", "normalizes"),
    [
        (lambda: gymnasium.make("CartPole-v1", max_episode_steps=12), False),
        (lambda: gymnasium.make("Pendulum-v1", max_episode_steps=5), True),
        ("FrozenLake-v1", False),
        (with_dict_observations, True),
    ],
)
def test_its_batches_hold_the_rows_of_the_stock_buffers(env, normalizes, timeouts, device):
    envs = make_vec_env(env, 3, seed=0)
    is_dict = isinstance(envs.observation_space, spaces.Dict)
    settings = 91, envs.observation_space, envs.action_space, device, 3, False, timeouts
    ours, stock = (
        ReplayBuffer(*settings, storage=device),
        (buffers.DictReplayBuffer if is_dict else buffers.ReplayBuffer)(*settings),
    )
    obs = envs.reset()
    for _ in range(50):
        action = np.array([envs.action_space.sample() for _ in range(3)])
        next_obs, reward, done, infos = envs.step(action)
        for buffer in (ours, stock):
            buffer.add(obs, next_obs, action, reward, done, infos)
        obs = next_obs
    scaler = VecNormalize(envs, norm_obs_keys=["state"] if is_dict else None) if normalizes else None
    if scaler:
        scaler.reset()
        scaler.step(action)
    assert as_rows(ours.sample(3000, scaler)) == as_rows(stock.sample(3000, scaler))
    assert (ours.size(), ours.pos, ours.full) == (stock.size(), stock.pos, stock.full)


@pytest.mark.parametrize(
    ("kind", "policy", "env"),
    [(DQN, "MlpPolicy", "CartPole-v1"), (SAC, "MultiInputPolicy", with_dict_observations)],
)
def test_a_model_trains_and_saves_and_loads_its_buffer(kind, policy, env, tmp_path, device):
    def model():
        return kind(
            policy,
            make_vec_env(env, 2),
            buffer_size=500,
            replay_buffer_class=ReplayBuffer,
            replay_buffer_kwargs={"storage": device},
            seed=0,
            batch_size=8,
        )

    first, second = model().learn(140), model()
    first.save_replay_buffer(tmp_path / "buffer")
    second.load_replay_buffer(tmp_path / "buffer")
    assert first._n_updates > 0 and second.replay_buffer.size() == first.num_timesteps // 2
    samples = []
    for trained in (first, second):
        trained.set_random_seed(1)
        samples.append(as_rows(trained.replay_buffer.sample(5)))
    assert samples[0] == samples[1]
    assert len(second.learn(16).replay_buffer.table) == first.num_timesteps + 16


@pytest.mark.filterwarnings("ignore:.*n_steps=3")
def test_the_combinations_that_the_stock_buffers_reject_are_rejected():
    options = {"replay_buffer_class": ReplayBuffer, "optimize_memory_usage": True}
    with pytest.raises(ValueError, match="handle_timeout_termination"):
        DQN("MlpPolicy", "CartPole-v1", **options)
    options["replay_buffer_kwargs"] = {"handle_timeout_termination": False}
    with pytest.raises(NotImplementedError, match="n_steps"):
        DQN("MlpPolicy", "CartPole-v1", n_steps=3, **options)
