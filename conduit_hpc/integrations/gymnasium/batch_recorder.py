"""Pairs the results of a batch of environments into transitions.

A result has a row for each environment, or for those in `info["env_id"]`. The recorder reorders it by
environment, so `envs` below are indices of environments, and `rows` are indices into a result.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from conduit_hpc.integrations.gymnasium import infos
from conduit_hpc.integrations.gymnasium.autoreset import Autoreset
from conduit_hpc.integrations.gymnasium.introspection import find_attribute
from conduit_hpc.integrations.gymnasium.row_format import RowFormat
from conduit_hpc.integrations.gymnasium.transition_writer import TransitionWriter
from conduit_hpc.integrations.gymnasium.trees import (
    Bools,
    Indices,
    compare_rows,
    convert_to_numpy,
    list_leaves,
    replace_rows,
    take_rows,
)
from conduit_hpc.table.interface import BaseTable

# Environments raise these to reject arguments, before they start any work.
_REJECTIONS = (AssertionError, IndexError, RuntimeError, TypeError, ValueError)
_ALE_STATE_KEYS = ("lives", "frame_number", "episode_frame_number")


class _State(NamedTuple):
    """One assignment replaces it, so that no exception leaves it half updated. Arrays are by environment."""

    has_obs: Bools  # False before the first result, and after an exception has lost one
    has_ended: Bools  # and has not been reset yet
    is_in_flight: Bools  # has been sent an action or a reset, whose result has not been received
    obs: Any = None
    actions: Any = None
    result_envs: Indices | None = None  # of the last result
    start_frames: Indices | None = None  # ale-py's frame number at the start of each episode


class _Layout(NamedTuple):
    """Which environments a result has, and where."""

    envs: Indices
    row_by_env: Indices  # 0 for an absent environment
    is_present: Bools
    is_identity: bool

    def reorder(self, rows: Any) -> Any:
        return rows if self.is_identity else take_rows(rows, self.row_by_env)

    def merge(self, previous: Any, rows: Any) -> Any:
        """`rows` by environment, with the `previous` values of the absent environments."""
        if self.is_identity or previous is None:
            return self.reorder(rows)
        return replace_rows(previous, self.envs, rows)


class BatchRecorder:
    def __init__(
        self, env: Any, table: BaseTable, row_format: RowFormat, autoreset: Autoreset, env_count: int
    ) -> None:
        self.env_count = env_count
        self.row_format = row_format
        self._autoreset = autoreset
        self._writer = TransitionWriter(table, row_format, env_count)
        self._no_envs = np.zeros(env_count, bool)
        all_envs = np.arange(env_count)
        self._identity = _Layout(
            envs=all_envs, row_by_env=all_envs, is_present=~self._no_envs, is_identity=True
        )
        self._state = _State(has_obs=self._no_envs, has_ended=self._no_envs, is_in_flight=self._no_envs)
        self._was_reset = False

        base_env = env.unwrapped
        if row_format.info_selection:
            infos.enable_dtype_promotion(base_env)
        # In Gymnasium's own vectors, "env_id" would be an entry of a sub-environment's info.
        self._may_report_envs = not isinstance(base_env, SyncVectorEnv | AsyncVectorEnv)
        # By default, EnvPool sends actions to all environments in order, and ale-py to the last result's.
        self._acts_on_last_result = find_attribute(env, "all_env_ids") is None
        self._has_result_queue = hasattr(base_env, "recv") or isinstance(base_env, AsyncVectorEnv)
        self._may_have_unread_result = False

    def reset_envs(self, call: Callable[[], Any], selection: Any, *, has_result: bool = True) -> Any:
        """Return `call()`, which resets the environments in `selection`: a mask, indices, a slice or None."""
        self._check_usable()
        layout = self._build_layout(self._select_envs(selection))
        state, is_reset = self._state, layout.is_present
        if (state.is_in_flight & is_reset).any():
            raise RuntimeError(
                "cannot reset environments whose results have not been received, because later results would "
                "not match their actions: with batch_size < num_envs, reset once and rely on autoreset"
            )
        self._writer.close_gap()
        self._writer.truncate_episodes(is_reset)
        result = self._call_env(call)
        state = state._replace(
            has_obs=state.has_obs & ~is_reset,
            has_ended=state.has_ended & ~is_reset,
            is_in_flight=state.is_in_flight | is_reset,
        )
        self._state = self._apply_reset_result(state, layout, *result) if has_result else state
        self._was_reset = True
        self._writer.has_gap = False
        return result

    def step_envs(self, call: Callable[[], Any], actions: Any, env_ids: Any) -> Any:
        """Return `call()`, which sends `actions` and receives a result."""
        state = self._add_actions(actions, env_ids)
        return self._record_result(state, self._call_env(call))

    def send_actions(self, call: Callable[[], Any], actions: Any, env_ids: Any) -> None:
        state = self._add_actions(actions, env_ids)
        self._call_env(call)
        self._state = state
        self._writer.has_gap = False

    def receive_result(self, call: Callable[[], Any]) -> Any:
        self._check_can_step()
        self._writer.close_gap()
        state = self._state
        return self._record_result(state, self._call_env(call))

    def truncate_episodes(self) -> None:
        self._writer.truncate_episodes()

    def _call_env(self, call: Callable[[], Any]) -> Any:
        """Until the caller assigns the new state, the state says that no observation is known."""
        self._writer.has_gap = True
        self._state = self._state._replace(has_obs=self._no_envs, result_envs=None)
        self._may_have_unread_result = self._has_result_queue
        try:
            result = call()
        except _REJECTIONS:
            self._may_have_unread_result = False
            raise
        self._may_have_unread_result = False
        return result

    def _check_usable(self) -> None:
        self._autoreset.check_failure()
        if self._may_have_unread_result:
            raise RuntimeError(
                "an earlier call was interrupted while the environment's workers ran, so its results may no "
                "longer match their actions, even after reset(): create a new environment"
            )

    def _check_can_step(self) -> None:
        self._check_usable()
        if not self._was_reset:
            raise RuntimeError("call reset() on the recording environment before step()")

    def _select_envs(self, selection: Any) -> Indices:
        if selection is None:
            return self._identity.envs
        index = selection if isinstance(selection, slice) else convert_to_numpy(selection)
        try:
            return np.atleast_1d(self._identity.envs[index])
        except IndexError as error:
            raise ValueError(f"invalid selection among {self.env_count} environments: {error}") from None

    def _build_layout(self, envs: Indices) -> _Layout:
        if envs is self._identity.envs or np.array_equal(envs, self._identity.envs):
            return self._identity
        row_by_env = np.zeros(self.env_count, np.int64)
        row_by_env[envs] = np.arange(len(envs))
        is_present = np.zeros(self.env_count, bool)
        is_present[envs] = True
        return _Layout(envs=envs, row_by_env=row_by_env, is_present=is_present, is_identity=False)

    def _read_layout(self, info: Any, row_count: int, requested: _Layout) -> _Layout:
        """The layout of a result of `row_count` rows, for a call on the `requested` environments."""
        envs = infos.get_integers(info, "env_id", row_count) if self._may_report_envs else None
        if envs is not None and len(np.intersect1d(envs, self._identity.envs)) == row_count:
            return self._build_layout(envs)
        if row_count == self.env_count:
            return self._identity
        if row_count == len(requested.envs):
            return requested
        raise ValueError(
            f"the environment returned {row_count} rows for num_envs={self.env_count}, "
            "and info['env_id'] does not give a distinct environment for each"
        )

    def _apply_reset_result(self, state: _State, requested: _Layout, obs: Any, info: Any) -> _State:
        obs = self.row_format.convert_obs(obs)
        row_count = next((len(leaf) for leaf in list_leaves(obs) if leaf.ndim), self.env_count)
        layout = self._read_layout(info, row_count, requested)
        obs = layout.merge(state.obs, obs)
        has_obs = state.has_obs | (requested.is_present & layout.is_present)
        other_envs = (state.has_obs & layout.is_present).nonzero()[0]
        if len(other_envs) and list_leaves(obs):
            # An environment may ignore the selection, as Gymnasium's vectorized CartPole does. An observation
            # that has changed does not follow from the last step.
            is_equal = compare_rows(take_rows(state.obs, other_envs), take_rows(obs, other_envs)).all(0)
            has_changed = self._build_layout(other_envs[~is_equal]).is_present
            self._writer.truncate_episodes(has_changed)
            has_obs &= ~(has_changed & state.has_ended)  # Their next step may or may not be a reset.
        if (start_frames := _read_start_frames(info, row_count)) is not None:
            start_frames = layout.merge(state.start_frames, start_frames)
        return state._replace(
            obs=obs,
            has_obs=has_obs,
            is_in_flight=state.is_in_flight & ~layout.is_present,
            result_envs=self._identity.envs if layout is requested else layout.envs,
            start_frames=start_frames,
        )

    def _add_actions(self, actions: Any, env_ids: Any) -> _State:
        """The state after `actions` are sent to `env_ids`."""
        self._check_can_step()
        self._writer.close_gap()
        state = self._state
        if env_ids is None and isinstance(actions, Mapping) and not self._acts_on_last_result:
            env_ids = actions.get("env_id")
        if env_ids is not None or not self._acts_on_last_result:
            layout = self._build_layout(self._select_envs(env_ids))
        elif state.result_envs is not None:
            layout = self._build_layout(state.result_envs)
        else:  # An exception has lost the last result, so no observation is known to pair the actions with.
            return state
        if self._autoreset.mode is AutoresetMode.DISABLED and (state.has_ended & layout.is_present).any():
            raise RuntimeError(
                f"the episodes of environments {state.has_ended.nonzero()[0].tolist()} had ended before this "
                "step, and autoreset_mode is 'Disabled': call reset(options={'reset_mask': ...})"
            )
        return state._replace(
            actions=layout.merge(state.actions, self._convert_actions(actions, len(layout.envs))),
            is_in_flight=state.is_in_flight | layout.is_present,
        )

    def _convert_actions(self, actions: Any, row_count: int) -> Any:
        actions = self.row_format.convert_action(actions)
        if self.env_count == 1 and getattr(actions, "shape", ...) == self.row_format.action_space.shape:
            return actions[None]  # ManiSkill accepts one environment's action without the batch axis.
        for leaf in list_leaves(actions):
            if leaf.shape[:1] != (row_count,):
                raise ValueError(
                    f"action has shape {list(leaf.shape)}, not a row for each of {row_count} environments"
                )
        return actions

    def _record_result(self, state: _State, result: Any) -> Any:
        returned_obs, rewards, terminated, truncated, info = result
        terminated = convert_to_numpy(terminated).astype(bool).ravel()
        truncated = convert_to_numpy(truncated).astype(bool).ravel()
        row_count = len(terminated)
        layout = self._read_layout(info, row_count, self._identity)
        terminated, truncated = layout.reorder(terminated), layout.reorder(truncated)
        rewards = layout.reorder(self.row_format.convert_reward(rewards))
        next_obs = current_obs = layout.merge(state.obs, self.row_format.convert_obs(returned_obs))
        is_step = state.has_obs & layout.is_present
        has_ended = (terminated | truncated) & layout.is_present

        # With `life_loss_info`, ale-py reports a termination at each lost life, and the game continues.
        is_same_game = self._no_envs
        if (start_frames := _read_start_frames(info, row_count)) is not None:
            self._check_ale_info_keys()
            start_frames = layout.merge(state.start_frames, start_frames)
            is_same_game = start_frames == state.start_frames

        if len(reset_envs := (is_step & state.has_ended & ~is_same_game).nonzero()[0]):
            self._autoreset.check_reset_step(reset_envs, rewards, has_ended)
            is_step[reset_envs] = False
        was_reset = self._no_envs
        if self._autoreset.may_have_reset(info) and len(envs := (has_ended & ~is_same_game).nonzero()[0]):
            final_obs = self._autoreset.read_final_obs(
                info,
                layout.row_by_env[envs],
                row_count,
                self.row_format,
                obs=take_rows(current_obs if state.obs is None else state.obs, envs),
                returned_obs=take_rows(current_obs, envs),
            )
            if final_obs is not None:
                next_obs = replace_rows(current_obs, envs, final_obs)
                was_reset = has_ended & ~is_same_game

        if self._autoreset.mode is AutoresetMode.SAME_STEP:
            has_ended = self._no_envs
        self._state = state._replace(
            obs=current_obs,
            has_obs=state.has_obs | layout.is_present,
            has_ended=np.where(layout.is_present, has_ended, state.has_ended),
            is_in_flight=state.is_in_flight & ~layout.is_present,
            result_envs=layout.envs,
            start_frames=start_frames,
        )
        if step_count := np.count_nonzero(is_step):
            values = {
                "obs": state.obs,
                "action": state.actions,
                "reward": rewards,
                "next_obs": next_obs,
                "terminated": terminated,
                "truncated": truncated,
            }
            if self.row_format.info_selection:
                values["info"] = self._read_info(info, layout, is_step, was_reset)
            self._writer.write_transition(values, None if step_count == self.env_count else is_step)
        self._writer.has_gap = False
        return result

    def _read_info(self, info: Any, layout: _Layout, is_step: Bools, was_reset: Bools) -> Any:
        """The selected entries by environment. A reset within the step moves them to `final_info`."""
        row_count = len(layout.envs)
        is_final = was_reset & infos.find_rows_with(info, "final_info", row_count)[layout.row_by_env]
        values = None
        for source, mask in (info, ~is_final), (infos.get_entry(info, "final_info"), is_final):
            if len(envs := (is_step & mask).nonzero()[0]):
                rows = infos.read_values(
                    source, self.row_format.info_selection, layout.row_by_env[envs], row_count
                )
                values = self._build_layout(envs).merge(values, rows)
        return values

    def _check_ale_info_keys(self) -> None:
        keys = [key for key in self.row_format.info_selection or () if key in _ALE_STATE_KEYS]
        if keys and self._autoreset.mode is AutoresetMode.SAME_STEP:
            raise ValueError(
                f"with autoreset_mode='SameStep', ale-py replaces an episode's last info[{keys[0]!r}] with "
                "the reset's: create it with autoreset_mode='NextStep', or remove the key from `info`"
            )


def _read_start_frames(info: Any, row_count: int) -> Indices | None:
    """For ale-py's vector environment, the frame number at which each row's game started."""
    if infos.get_entry(info, "env_id") is None:
        return None
    frames = infos.get_integers(info, "frame_number", row_count)
    episode_frames = infos.get_integers(info, "episode_frame_number", row_count)
    return None if frames is None or episode_frames is None else frames - episode_frames
