"""Pairs the results of an environment without a batch axis into transitions."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from conduit_hpc.integrations.gymnasium import infos
from conduit_hpc.integrations.gymnasium.autoreset import Autoreset
from conduit_hpc.integrations.gymnasium.row_format import RowFormat
from conduit_hpc.integrations.gymnasium.transition_writer import TransitionWriter
from conduit_hpc.integrations.gymnasium.trees import map_leaves, stack_rows
from conduit_hpc.table.interface import BaseTable

_FIRST_ROW = np.zeros(1, np.int64)


class SingleRecorder:
    def __init__(
        self, env: gymnasium.Env, table: BaseTable, row_format: RowFormat, autoreset: Autoreset
    ) -> None:
        self._env = env
        self._row_format = row_format
        self._autoreset = autoreset
        self._writer = TransitionWriter(table, row_format, None)
        self._was_reset = False
        self._needs_reset = False
        # The observation at which the next action is taken, or None if the next step is no transition:
        # it is an automatic reset, or an exception has left the environment's state unknown.
        self._obs: Any = None

    def reset_env(self, **arguments: Any) -> Any:
        self._writer.close_gap()
        self._writer.truncate_episodes()
        self._obs = None
        result = self._env.reset(**arguments)
        self._obs = self._row_format.convert_obs(result[0])
        self._was_reset = True
        self._needs_reset = False
        return result

    def step_env(self, action: Any) -> Any:
        row_format, writer = self._row_format, self._writer
        self._check_can_step()
        writer.close_gap()
        converted_action = row_format.convert_action(action)
        obs = self._obs
        writer.has_gap = True
        self._obs = None
        returned_obs, reward, terminated, truncated, info = result = self._env.step(action)
        terminated, truncated = _convert_flag("terminated", terminated), _convert_flag("truncated", truncated)
        next_obs = current_obs = row_format.convert_obs(returned_obs)
        if terminated or truncated:
            if (final_obs := self._read_final_obs(info, obs, current_obs)) is not None:
                next_obs = final_obs
                info = info.get("final_info", info)
            else:
                self._needs_reset = self._autoreset.mode is not AutoresetMode.NEXT_STEP
                current_obs = None
        self._obs = current_obs
        if obs is not None:
            reward = row_format.convert_reward(reward)
            values = {
                "obs": obs,
                "action": converted_action,
                "reward": reward.reshape(()) if reward.shape == (1,) else reward,
                "next_obs": next_obs,
                "terminated": terminated,
                "truncated": truncated,
            }
            if row_format.info_selection:
                values["info"] = infos.read_single_values(info, row_format.info_selection)
            writer.write_transition(values)
        writer.has_gap = False
        return result

    def truncate_episodes(self) -> None:
        self._writer.truncate_episodes()

    def _check_can_step(self) -> None:
        self._autoreset.check_failure()
        if not self._was_reset:
            raise RuntimeError("call reset() on the recording environment before step()")
        if self._needs_reset:
            raise RuntimeError(
                "the episode had ended before this step: call reset(), "
                "or pass Record the autoreset_mode of an environment that resets itself"
            )

    def _read_final_obs(self, info: Any, obs: Any, returned_obs: Any) -> Any:
        if not self._autoreset.may_have_reset(info):
            return None
        batch = self._autoreset.read_final_obs(
            [info],
            _FIRST_ROW,
            1,
            self._row_format,
            obs=stack_rows([returned_obs if obs is None else obs]),
            returned_obs=stack_rows([returned_obs]),
        )
        return None if batch is None else map_leaves(lambda leaf: leaf[0], batch)


def _convert_flag(name: str, value: Any) -> bool:
    if type(value) is not bool and math.prod(np.shape(value)) != 1:
        raise TypeError(
            f"{name} has shape {list(np.shape(value))}, so the environment is batched: "
            "give it the attributes num_envs, single_observation_space and single_action_space"
        )
    return bool(value)
