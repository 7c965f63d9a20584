"""Batched environments with the interfaces of other libraries. Each logs the transitions that happen."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

OBSERVATION_SPACE = spaces.Box(0, 1e7, (1,))
ACTION_SPACE = spaces.Discrete(1000)


class Simulation:
    """Observations are unique numbers. Environment `index` has episodes of `index + 2` steps."""

    def __init__(self, env_count):
        self.obs = np.zeros((env_count, 1), np.float32)  # updated in place
        self.step_counts = np.zeros(env_count, int)
        self.transitions = []
        self._last_number = 0

    def _advance(self, index):
        self._last_number += 1
        self.obs[index] = self._last_number

    def reset_env(self, index):
        self._advance(index)
        self.step_counts[index] = 0

    def step_env(self, index, action):
        """Return the reward, `terminated` and `truncated`."""
        obs = self.obs[index, 0]
        self._advance(index)
        self.step_counts[index] += 1
        has_ended = self.step_counts[index] % (index + 2) == 0
        terminated = bool(has_ended and index % 2 == 0)
        self.transitions.append((int(obs), int(action), int(self.obs[index, 0]), terminated))
        return float(obs), terminated, bool(has_ended and not terminated)


class SimulatedEnv:
    def __init__(self, env_count=3, mode=None):
        self.num_envs = env_count
        self.metadata = {"autoreset_mode": mode} if mode else {}
        self.simulation = Simulation(env_count)
        self.single_observation_space = OBSERVATION_SPACE
        self.single_action_space = ACTION_SPACE
        self.observation_space = batch_space(OBSERVATION_SPACE, env_count)
        self.action_space = batch_space(ACTION_SPACE, env_count)

    def reset(self, *, seed=None, options=None, env_ids=None):
        indices = (options or {}).get("env_idx", env_ids)
        for index in range(self.num_envs) if indices is None else indices.tolist():
            self.simulation.reset_env(index)
        return self.convert(self.simulation.obs), {}

    def convert(self, array):
        return array

    def step_all(self, actions):
        results = [self.simulation.step_env(index, action) for index, action in enumerate(actions)]
        return map(np.array, zip(*results, strict=True))


class SameStepMixin(SimulatedEnv):
    """`build_info(final_obs, has_ended, step_info, reset_info)` gives the layout."""

    def __init__(self, build_info, **options):
        super().__init__(**options)
        self.build_info = build_info

    def step(self, actions):
        rewards, terminated, truncated = self.step_all(actions)
        has_ended, simulation = terminated | truncated, self.simulation
        final_obs = self.convert(simulation.obs.copy())
        step_info = {"number": self.convert(simulation.obs[:, 0].copy())}
        for index in has_ended.nonzero()[0]:
            simulation.reset_env(index)
        reset_info = {"number": self.convert(simulation.obs[:, 0].copy())}
        info = self.build_info(final_obs, has_ended, step_info, reset_info)
        return *map(self.convert, (simulation.obs, rewards, terminated, truncated)), info


class TorchMixin:
    def convert(self, array):
        return torch.from_numpy(array)


class SameStepVectorEnv(SameStepMixin, VectorEnv):
    pass


class SameStepTorchEnv(TorchMixin, SameStepMixin, gymnasium.Env):
    """Like Isaac Lab's."""


class NonResettingTorchEnv(TorchMixin, SimulatedEnv, gymnasium.Env):
    """Like ManiSkill's."""

    def step(self, actions):
        results = self.step_all(actions.reshape(self.num_envs))
        return *map(self.convert, (self.simulation.obs, *results)), {}


def build_isaac_lab_info(final_obs, has_ended, step_info, reset_info):
    return step_info | {"final_obs": final_obs}


def build_maniskill_info(final_obs, has_ended, step_info, reset_info):
    final = {"final_observation": final_obs, "_final_observation": has_ended, "final_info": step_info}
    return reset_info | final | {"_final_info": has_ended} if has_ended.any() else step_info


def build_gym_info(final_obs, has_ended, step_info, reset_info):
    """Arrays of objects, as in Gymnasium 0.29."""
    observations, final_infos = np.full((2, len(has_ended)), None)
    for index in has_ended.nonzero()[0]:
        observations[index] = final_obs[index]
        final_infos[index] = {"number": step_info["number"][index]}
    return reset_info | {"final_observation": observations, "final_info": final_infos}


def build_supersuit_info(final_obs, has_ended, step_info, reset_info):
    return [
        {"number": number} | ({"terminal_observation": obs} if is_final else {})
        for number, obs, is_final in zip(step_info["number"], final_obs, has_ended, strict=True)
    ]


def build_info_without_final_obs(final_obs, has_ended, step_info, reset_info):
    return step_info


class AtariPool(SimulatedEnv, VectorEnv):
    """Like ale-py's: a result has `batch_size` environments in any order, and the next actions go to those.

    With `has_lives`, every other end of an episode is a lost life, after which the game continues.
    """

    def __init__(self, batch_size, mode=AutoresetMode.NEXT_STEP, has_lives=False):
        super().__init__(env_count=4, mode=mode)
        self.batch_size = batch_size
        self._has_lives = has_lives
        self._random = np.random.default_rng(0)
        self._pending = {}  # each environment's action, or None for a reset
        self._is_over = np.zeros(4, bool)
        self._frames = np.zeros(4, int)

    def async_reset(self):
        self._pending = dict.fromkeys(range(4))

    def reset(self, *, seed=None, options=None):
        self.async_reset()
        obs, *_, info = self.recv()
        return obs, info

    def send(self, actions):
        self._pending |= dict(zip(self._result_envs, actions.tolist(), strict=True))

    def step(self, actions, *arguments):
        self.send(actions, *arguments)
        return self.recv()

    def recv(self):
        envs = self._result_envs = self._random.permutation(list(self._pending))[: self.batch_size]
        *results, final_obs = map(np.array, zip(*map(self._execute, envs), strict=True))
        info = {"env_id": envs, "number": self.simulation.obs[envs, 0], "frame_number": self._frames[envs]}
        info["episode_frame_number"] = self.simulation.step_counts[envs]
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            info["final_obs"] = final_obs
        return self.simulation.obs[envs], *results, info

    def _execute(self, index):
        simulation, action = self.simulation, self._pending.pop(index)
        final_obs = np.full(1, -1, np.float32)  # ale-py leaves it uninitialized unless the game is over.
        if action is None or self._is_over[index]:
            simulation.reset_env(index)
            self._is_over[index] = False
            return 0.0, False, False, final_obs
        reward, terminated, truncated = simulation.step_env(index, action)
        self._frames[index] += 1
        is_lost_life = self._has_lives and terminated and simulation.step_counts[index] == index + 2
        if (terminated or truncated) and not is_lost_life:
            if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
                final_obs = simulation.obs[index].copy()
                simulation.reset_env(index)
            else:
                self._is_over[index] = True
        return reward, terminated, truncated, final_obs


class EnvPool(AtariPool):
    """Like EnvPool's: actions go to `env_id`, or to all environments in order."""

    all_env_ids = np.arange(4)

    def send(self, actions, env_id=None):
        self._result_envs = self.all_env_ids if env_id is None else env_id
        super().send(actions)
