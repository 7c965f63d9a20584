"""Stable-Baselines3's replay buffer, on a `Table`. Pass it as `replay_buffer_class`."""

import inspect
import traceback
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples

from conduit_hpc.integrations.ring import Positions
from conduit_hpc.integrations.sb3.arrays import assign_array
from conduit_hpc.integrations.sb3.steps import StepStorage
from conduit_hpc.table.checks import real_number, whole_number
from conduit_hpc.table.schema import mapped
from conduit_hpc.table.table import Table

DEFAULT_GAMMA = 0.99
_FLOAT32 = np.dtype(np.float32)


def _define_array_attribute(field_name: str) -> Any:
    def get_array(buffer: "ReplayBuffer") -> Any:
        if field_name not in buffer._steps.zero_row:
            raise AttributeError("with optimize_memory_usage=True, the buffer has no next_observations")
        return buffer._steps.get_array(field_name)

    return property(get_array, lambda buffer, value: assign_array(get_array(buffer), value))


class ReplayBuffer(buffers.ReplayBuffer):
    """Replaces `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`, and samples the same batches.

    `storage` is the table's device, and `device` the batches'. `n_steps` and `gamma` default to those of the
    model that creates the buffer.
    """

    pos: int

    observations = _define_array_attribute("obs")
    next_observations = _define_array_attribute("next_obs")
    actions = _define_array_attribute("action")
    rewards = _define_array_attribute("reward")
    dones = _define_array_attribute("done")
    timeouts = _define_array_attribute("timeout")

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        storage: str = "cpu",
        *,
        n_steps: int | None = None,
        gamma: float | None = None,
    ) -> None:
        model = _find_calling_model()
        self._has_discounts = n_steps is not None or getattr(model, "n_steps", 1) > 1
        if n_steps is None:
            n_steps = getattr(model, "n_steps", 1)
        if gamma is None:
            gamma = getattr(model, "gamma", DEFAULT_GAMMA)
        self.n_steps = whole_number("n_steps", n_steps)
        self.gamma = real_number("gamma", gamma)
        if optimize_memory_usage and handle_timeout_termination:
            raise ValueError(
                "optimize_memory_usage=True does not keep the final observation of a truncated episode: "
                'pass replay_buffer_kwargs={"handle_timeout_termination": False}'
            )
        if optimize_memory_usage and self._has_discounts:
            raise NotImplementedError(f"optimize_memory_usage=True cannot be combined with n_steps={n_steps}")
        # The parent's constructor would allocate all its arrays.
        buffers.BaseBuffer.__init__(
            self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs
        )
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._storage = storage
        self._allocate_steps()

    @property
    def table(self) -> Table:
        return self._steps.ring.table

    def reset(self) -> None:
        super().reset()
        self._steps.clear()

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]
    ) -> None:
        zero_step = self._zero_step
        zero_obs = zero_step["obs"]
        timeouts = zero_step["timeout"]
        if self.handle_timeout_termination:
            is_truncated = [info.get("TimeLimit.truncated", False) for info in infos]
            if is_truncated != self._no_timeouts:
                timeouts = _convert_value(is_truncated, timeouts, "infos")
        # The common case is inline, because a call for each value would take longer than the write.
        if type(zero_obs) is not dict:
            obs = np.asarray(obs, zero_obs.dtype)
            next_obs = np.asarray(next_obs, zero_obs.dtype)
        if type(zero_obs) is dict or not obs.shape == next_obs.shape == zero_obs.shape:
            obs = _convert_value(obs, zero_obs, "obs")
            next_obs = _convert_value(next_obs, zero_obs, "next_obs")
        action = np.asarray(action, self._action_dtype)
        if action.shape != self._action_shape:
            action = action.reshape(self._action_shape)
        reward = np.asarray(reward, _FLOAT32)
        done = np.asarray(done, _FLOAT32)
        if not reward.shape == done.shape == timeouts.shape:
            reward = _convert_value(reward, timeouts, "reward")
            done = _convert_value(done, timeouts, "done")
        rows = {"obs": obs, "action": action, "reward": reward, "done": done, "timeout": timeouts}
        self._steps.write_step(self.pos, rows, next_obs)
        self.pos += 1
        if self.pos == self.buffer_size:
            self.full = True
            self.pos = 0

    def _get_samples(self, batch_inds: NDArray[Any], env: Any = None) -> Any:
        """`sample` has drawn the steps. The environments come from NumPy's generator, as in the parent."""
        positions = np.asarray(batch_inds, np.int64) % self.buffer_size
        if self.n_envs > 1:
            positions = positions * self.n_envs + np.random.randint(0, self.n_envs, len(positions))
        if self._has_discounts:
            rows = self._read_n_step_transitions(positions, env)
        else:
            rows = self._read_transitions(positions, env)
        if env is not None:
            for name in ("obs", "next_obs"):
                rows[name] = mapped(torch.as_tensor, env.normalize_obs(mapped(_to_numpy, rows[name])))
        if self.device.type != "cpu" or self._storage != "cpu":
            rows = mapped(lambda tensor: tensor.to(self.device), rows)
        return (DictReplayBufferSamples if isinstance(rows["obs"], dict) else ReplayBufferSamples)(
            observations=rows["obs"],
            actions=rows["action"],
            next_observations=rows["next_obs"],
            dones=rows["done"].unsqueeze_(1),
            rewards=rows["reward"].unsqueeze_(1),
            discounts=rows.get("discount"),
        )

    def _read_transitions(self, positions: Positions, env: Any) -> dict[str, Any]:
        rows = self._steps.read(positions)
        rows["done"].addcmul_(rows["done"], rows["timeout"], value=-1)
        if self.optimize_memory_usage:
            next_positions = (positions + self.n_envs) % (self.buffer_size * self.n_envs)
            rows["next_obs"] = self._steps.read(next_positions, ("obs",))["obs"]
        if env is not None:
            rows["reward"] = torch.as_tensor(self._normalize_reward(_to_numpy(rows["reward"]), env))
        return rows

    def _read_n_step_transitions(self, positions: Positions, env: Any) -> dict[str, Any]:
        """A window ends after `n_steps`, at the end of its episode, or at the newest step."""
        offsets = np.arange(self.n_steps)
        newest_step = (self.pos - 1) % self.buffer_size
        max_offsets = np.minimum(
            (newest_step - positions // self.n_envs) % self.buffer_size, self.n_steps - 1
        )
        # One row for each offset. Past the newest step, a window repeats that step.
        windows = positions + np.minimum(offsets[:, None], max_offsets) * self.n_envs
        windows %= self.buffer_size * self.n_envs
        columns = self._steps.read(windows.ravel(), ("reward", "done", "timeout"))
        rewards, dones, timeouts = (
            _to_numpy(columns[name]).reshape(windows.shape) for name in ("reward", "done", "timeout")
        )
        is_end = np.logical_or(dones, timeouts)
        is_end[-1] = True
        last_offsets = np.minimum(is_end.argmax(axis=0), max_offsets)
        last_indices = last_offsets * len(positions) + np.arange(len(positions))
        powers = self.gamma ** np.arange(self.n_steps + 1, dtype=np.float32)
        # VecNormalize clips each reward, so normalization precedes the sum.
        terms = self._normalize_reward(rewards, env) * powers[:-1, None] * (offsets[:, None] <= last_offsets)
        columns = {
            "reward": terms.sum(axis=0),
            "done": dones.take(last_indices) * (1 - timeouts.take(last_indices)),
            "discount": powers[last_offsets + 1, None],
        }
        return {
            **self._steps.read(positions, ("obs", "action")),
            **self._steps.read(windows.take(last_indices), ("next_obs",)),
            **{name: torch.from_numpy(column) for name, column in columns.items()},
        }

    def _allocate_steps(self) -> None:
        space: Any = self.observation_space
        shape: Any = self.obs_shape
        if isinstance(space, spaces.Dict):
            zero_obs: Any = {key: np.zeros(shape[key], space[key].dtype) for key in shape}
        else:
            zero_obs = np.zeros(shape, space.dtype)
        zero_row = {
            "obs": zero_obs,
            "action": np.zeros(self.action_dim, self._maybe_cast_dtype(self.action_space.dtype)),
            **{name: np.zeros((), np.float32) for name in ("reward", "done", "timeout")},
        }
        if not self.optimize_memory_usage:
            zero_row["next_obs"] = zero_obs
        self._steps = StepStorage(zero_row, self.buffer_size, self.n_envs, self._storage)
        self._zero_step = mapped(lambda zero: np.zeros((self.n_envs, *zero.shape), zero.dtype), zero_row)
        self._action_dtype = zero_row["action"].dtype
        self._action_shape = (self.n_envs, self.action_dim)
        self._no_timeouts = [False] * self.n_envs

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if content := self.__dict__.pop("table", None):  # a pickle of version 0.1
            self._has_discounts = False
            self.n_steps = 1
            self.gamma = DEFAULT_GAMMA
            self._allocate_steps()
            self._steps.import_version_1(Table.from_bytes(content))


def _convert_value(value: Any, zeros: Any, name: str) -> Any:
    """`value` with the shape and dtype of `zeros`, cast and broadcast as an assignment to it would be."""
    if type(zeros) is dict:
        return {key: _convert_value(value[key], zeros[key], f"{name}[{key!r}]") for key in zeros}
    array = np.asarray(value, zeros.dtype)
    if array.shape == zeros.shape:
        return array
    if array.squeeze().shape == zeros.squeeze().shape:  # such as a Discrete observation, which gains an axis
        return array.reshape(zeros.shape)
    try:
        return np.broadcast_to(array, zeros.shape)
    except ValueError:
        raise ValueError(f"{name} has shape {array.shape}, expected {zeros.shape}") from None


def _find_calling_model() -> OffPolicyAlgorithm | None:
    """A model passes `n_steps` to no buffer class but its own, and would then train on one-step returns."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_setup_model" and isinstance(
            frame.f_locals.get("self"), OffPolicyAlgorithm
        ):
            return frame.f_locals["self"]
    return None


def _to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    return tensor.numpy(force=True)
