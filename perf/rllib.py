"""RLlib with the plane and without, by our own clocks around the same parts of both.

It starts Ray, so run it as `make bench-rllib`. Buffers are full.
"""

import os
import sys
import time
from collections.abc import Callable
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium
import numpy as np
import ray
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback

from conduit_hpc.integrations import rllib
from perf.report import number, show, spread, verdict

CAPACITY, FRAGMENT, REPEATS, STEPS = 20_000, 64, 5, 12
COLUMNS = ["", "path", "ours", "fall", "", "step", "ours", "fall", "target"]
ALGORITHMS = {"DQN": (DQNConfig, "MountainCar-v0"), "SAC": (SACConfig, "Pendulum-v1")}


class Stopwatch:
    seconds = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            self.seconds += time.perf_counter() - start
            return result

        return call


class Arm(Stopwatch):
    def __init__(self, config: Any) -> None:
        self.algorithm = config.build_algo()
        algorithm, learner = self.algorithm, self.algorithm.learner_group._learner
        for _ in range(CAPACITY // FRAGMENT + 2):
            algorithm.local_replay_buffer.add(algorithm.env_runner.sample())
        for _ in range(3):
            algorithm.train()
        parts = [(algorithm.local_replay_buffer, name) for name in ("add", "sample", "update_priorities")]
        parts.append((learner, "_make_batch_if_necessary"))  # its connectors
        if hasattr(learner, "_replay"):
            parts += [(algorithm.env_runner._episodes, "write"), (learner, "_columns_of")]
            parts += [(learner._replay, "sample"), (learner._replay, "update_priorities")]
        for owner, name in parts:
            if hasattr(owner, name):
                setattr(owner, name, self.timed(getattr(owner, name)))

    def turn(self) -> tuple[float, float]:
        """Milliseconds of a training step, and of its experience path."""
        start, self.seconds = time.perf_counter(), 0.0
        for _ in range(STEPS):
            self.algorithm.training_step()
        return 1e3 * (time.perf_counter() - start) / STEPS, 1e3 * self.seconds / STEPS


def _row(name: str, turns: list[list[float]], target: float) -> list[str]:
    step, path, our_step, our_path = map(median, zip(*turns, strict=True))
    falls, gains = ([1 - turn[2 + part] / turn[part] for turn in turns] for part in (1, 0))
    paths = [number(path), number(our_path), spread(falls, "{:.1%}"), verdict(median(falls) >= target)]
    return [name, *paths, number(step), number(our_step), spread(gains, "{:.0%}"), f"{0.9 * path / step:.0%}"]


def _off_policy() -> None:
    rows = []
    for name, (kind, env) in ALGORITHMS.items():
        for batch in (256, 1024):
            config = kind().environment(env).env_runners(num_env_runners=0, rollout_fragment_length=FRAGMENT)
            config.training(train_batch_size_per_learner=batch, num_steps_sampled_before_learning_starts=0)
            config.reporting(min_sample_timesteps_per_iteration=0, min_time_s_per_iteration=0)
            config.replay_buffer_config["capacity"] = CAPACITY
            arms = Arm(config), Arm(rllib.enable(config))
            turns = [[*arms[0].turn(), *arms[1].turn()] for _ in range(REPEATS)]
            for arm in arms:
                arm.algorithm.stop()
            rows.append(_row(f"{name}, {batch}", turns, 0.97))
    show("RLlib, all in one process: ms a step", COLUMNS, rows)


class TimedLearner(PPOTorchLearner, Stopwatch):
    """It counts its compute: the gradient steps, and the values that advantages need."""

    def build(self) -> None:
        super().build()
        self._update, estimating = self.timed(self._update), self._learner_connector.connectors[-1]
        estimating.__class__ = type(
            "Timed", (type(estimating),), {"__call__": self.timed(type(estimating).__call__)}
        )


class Frames(gymnasium.Env):
    """Observations of Open X-Embodiment's size, which take no time to make."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (62_000,)), gymnasium.spaces.Box(-1, 1, (7,))

    def __init__(self, _: Any = None) -> None:
        self._steps = 0

    def reset(self, **_: Any) -> Any:
        self._steps = 0
        return np.ones(62_000, np.float32), {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        return np.ones(62_000, np.float32), 0.0, False, self._steps == 40, {}


class Stepping(RLlibCallback):
    """Counts the time from step to step. Between two episodes, the runner stacks the first's rows."""

    def on_episode_step(self, *, env_runner: Any, **_: Any) -> None:
        now, state = time.perf_counter(), vars(env_runner)
        state["stepped"], state["since"] = state.get("stepped", 0) + now - state.get("since", now), now

    def on_episode_end(self, *, env_runner: Any, **_: Any) -> None:
        del env_runner.since

    def on_episode_created(self, *, env_runner: Any, **_: Any) -> None:
        env_runner.since = time.perf_counter()


def _on_policy() -> None:
    """The path is all of a step but the runner's stepping, the learner's compute and the weights' sync."""
    config = (
        PPOConfig()
        .environment(Frames)
        .env_runners(num_env_runners=1)
        .rl_module(model_config={"fcnet_hiddens": [8]})
    )
    config.training(
        train_batch_size_per_learner=1000, num_epochs=1, minibatch_size=250, shuffle_batch_per_epoch=False
    )
    config.learners(num_learners=1, learner_class=TimedLearner)
    config.callbacks(Stepping)
    algorithms = [its.build_algo() for its in (config, rllib.enable(config))]

    def turn(algorithm: Any) -> list[float]:
        algorithm.env_runner_group.foreach_env_runner(lambda its: vars(its).pop("since", None))
        start = time.perf_counter()
        algorithm.training_step()
        whole = time.perf_counter() - start
        (stepped,) = algorithm.env_runner_group.foreach_env_runner(
            lambda its: vars(its).pop("stepped"), local_env_runner=False
        )
        (computed,) = algorithm.learner_group.foreach_learner(lambda its: vars(its).pop("seconds"))
        start = time.perf_counter()
        algorithm.env_runner_group.sync_weights(
            from_worker_or_learner_group=algorithm.learner_group, inference_only=True
        )
        return [
            1e3 * whole,
            1e3 * (whole - stepped - computed.get() - (time.perf_counter() - start)),
        ]

    turns = [[*turn(algorithms[0]), *turn(algorithms[1])] for _ in range(REPEATS + 4)][2:]
    for algorithm in algorithms:
        algorithm.stop()
    show("RLlib, with a remote learner: ms a step", COLUMNS, [_row("PPO, 248 kB a step", turns, 0.9)])


def _learning() -> None:
    torch.set_num_threads(1)
    dqn = DQNConfig().training(lr=1e-3, train_batch_size_per_learner=32, epsilon=[(0, 1.0), (3000, 0.02)])
    dqn.training(target_network_update_freq=100, num_steps_sampled_before_learning_starts=500)
    dqn.env_runners(rollout_fragment_length=4).reporting(metrics_num_episodes_for_smoothing=20)
    ppo = PPOConfig().training(train_batch_size_per_learner=1000, num_epochs=4, lr=1e-3, vf_loss_coeff=0.01)
    rows = []
    for name, config in [("DQN", dqn), ("PPO", ppo)]:
        config.environment("CartPole-v1").env_runners(num_env_runners=0).reporting(min_time_s_per_iteration=0)
        config.rl_module(model_config={"fcnet_hiddens": [64, 64], "fcnet_activation": "relu"})
        rows.append([name])
        for switch in (lambda its: its, rllib.enable):
            finals = []
            for seed in range(3):
                algorithm = switch(config.debugging(seed=seed)).build_algo()
                finals.append(
                    [algorithm.train() for _ in range(12)][-1]["env_runners"]["episode_return_mean"]
                )
                algorithm.stop()
            rows[-1].append(", ".join(map(number, finals)))
    show("CartPole: mean return after 12,000 steps, for three seeds", ["", "stock", "ours"], rows)


if __name__ == "__main__":
    if os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        sys.exit("run it as `make bench-rllib`, which keeps Ray off the network")
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        ray.init(address="local", include_dashboard=False, num_cpus=8, object_store_memory=2**31)
        for part in sys.argv[1:] or ["off_policy", "on_policy", "learning"]:
            globals()[f"_{part}"]()
