"""Determines an environment's autoreset mode, and checks it against what the environment returns."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.vector import (
    AutoresetMode,
    SyncVectorEnv,
    VectorEnv,
    VectorObservationWrapper,
    VectorRewardWrapper,
)

from conduit_hpc.integrations.gymnasium import infos
from conduit_hpc.integrations.gymnasium.introspection import list_layers
from conduit_hpc.integrations.gymnasium.row_format import RowFormat
from conduit_hpc.integrations.gymnasium.trees import (
    Bools,
    Indices,
    compare_rows,
    convert_to_numpy,
    list_leaves,
)

_MODE_ADVICE = (
    "Pass Record the environment's real autoreset_mode: 'NextStep' if the step after an episode's end resets "
    "it, 'SameStep' if the last step does, or 'Disabled' if you call reset()"
)
_OBSERVATION_WRAPPER_STEPS = (gymnasium.ObservationWrapper.step, VectorObservationWrapper.step)


class Autoreset:
    """`mode` is None for an environment that declares none, until its first episode ends."""

    def __init__(self, env: Any, mode: AutoresetMode | str | None, is_batched: bool) -> None:
        self._layers = list_layers(env)
        self._is_explicit = mode is not None
        self._is_batched = is_batched
        self._failure: str | None = None
        # For each observation leaf, whether a final observation has differed from the reset's.
        self._is_distinct: Bools | np.bool_ = np.bool_(self._is_explicit)
        if mode is not None:
            self.mode: AutoresetMode | None = _parse_mode(mode)
        elif is_batched:
            self.mode = _get_declared_mode(env)
        else:  # Not from `metadata`, into which Gymnasium 1.2 copies the mode of a vector of this class.
            has_wrapper = any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in self._layers)
            self.mode = AutoresetMode.NEXT_STEP if has_wrapper else None

        base_env = self._layers[-1]
        # Gymnasium's own environments declare the right mode, and a reward wrapper changes a reset's reward.
        self._checks_reset_rewards = not type(base_env).__module__.startswith("gymnasium.") and not any(
            isinstance(layer, VectorRewardWrapper | gymnasium.RewardWrapper) for layer in self._layers
        )
        if self.mode is AutoresetMode.SAME_STEP:
            self._check_wrappers()
            if isinstance(base_env, SyncVectorEnv):
                _protect_final_observations(base_env)
                self._is_distinct = np.True_

    def check_failure(self) -> None:
        """A wrong mode makes later steps wrong too, so its error persists."""
        if self._failure:
            raise ValueError(self._failure)

    def may_have_reset(self, info: Any) -> bool:
        """False if the step that ended an episode has not reset it, which spares `read_final_obs`."""
        if self.mode is AutoresetMode.SAME_STEP or (self.mode is None and self._is_batched):
            return True
        return type(info) is not dict or not info.keys().isdisjoint(infos.FINAL_OBS_KEYS)

    def read_final_obs(
        self, info: Any, rows: Indices, row_count: int, row_format: RowFormat, obs: Any, returned_obs: Any
    ) -> Any:
        """The final observations of the ended `rows`, or None if the environment has not reset them yet.

        `obs` and `returned_obs` are those rows' observations from before and after the step.
        """
        key = infos.find_final_obs_key(info, rows, row_count)
        if key is None and self.mode is None and self._is_batched:
            self._raise_error(
                "an episode ended, but the environment declares no metadata['autoreset_mode'] and its info "
                f"has no final observation. {_MODE_ADVICE}"
            )
        if key is None and self.mode is not AutoresetMode.SAME_STEP:
            return None
        if key is None or not infos.find_rows_with(info, key, row_count)[rows].all():
            self._raise_error(
                "an episode ended without the final observation that autoreset_mode 'SameStep' needs in info "
                f"({', '.join(infos.FINAL_OBS_KEYS)}). Either make the environment report it (in Isaac Lab, "
                f"set compute_final_obs=True), or correct the mode. {_MODE_ADVICE}"
            )
        final_obs = infos.read_observations(
            infos.get_entry(info, key), rows, row_format.convert_single_obs, row_format.convert_obs
        )
        if self.mode is not AutoresetMode.SAME_STEP:
            # An equal observation is no evidence against the caller, or against the contract of a single Env.
            if (self._is_explicit or not self._is_batched) and compare_rows(final_obs, returned_obs).all():
                return None
            if self.mode is not None:
                self._raise_error(
                    f"info has {key!r}, which reports a reset within the step, but autoreset_mode is "
                    f"{self.mode.value!r}. {_MODE_ADVICE}"
                )
            self._check_wrappers()
            self.mode = AutoresetMode.SAME_STEP
        if list_leaves(final_obs):
            self._check_not_overwritten(key, final_obs, obs, returned_obs)
        return final_obs

    def check_reset_step(self, envs: Indices, rewards: Any, has_ended: Bools) -> None:
        """In 'NextStep' mode, the step that resets `envs` has no reward and ends no episode."""
        if self._is_explicit:
            return
        if has_ended[envs].any() or (self._checks_reset_rewards and convert_to_numpy(rewards)[envs].any()):
            self._raise_error(
                "the environment declares autoreset_mode 'NextStep', but the step after an episode's end "
                f"has a reward or ends an episode, so it is not a reset. {_MODE_ADVICE}"
            )

    def _check_not_overwritten(self, key: str, final_obs: Any, obs: Any, reset_obs: Any) -> None:
        """Detect a final observation that is the environment's buffer, which the reset has overwritten."""
        if self._is_distinct.all():
            return
        is_scalar = np.array([leaf.ndim == 1 for leaf in list_leaves(final_obs)])  # which is immutable
        self._is_distinct = self._is_distinct | is_scalar | ~compare_rows(final_obs, reset_obs).all(1)
        if (~self._is_distinct & ~compare_rows(final_obs, obs).all(1)).any():
            self._raise_error(
                f"info[{key!r}] equals the first observation of the next episode, as it does if the "
                "environment reuses its observation buffer. Make it return copies, or create it with "
                "autoreset_mode='NextStep'. If the value is right, pass Record autoreset_mode='SameStep'"
            )

    def _check_wrappers(self) -> None:
        for layer in self._layers:
            if type(layer).step in _OBSERVATION_WRAPPER_STEPS:
                raise TypeError(
                    f"{type(layer).__name__} transforms observations, but not the final observations that "
                    "autoreset_mode 'SameStep' puts in info: apply Record inside that wrapper"
                )

    def _raise_error(self, message: str) -> NoReturn:
        self._failure = message
        raise ValueError(message)


def _parse_mode(value: Any) -> AutoresetMode:
    """Accept the enum, its value ("NextStep") or its name ("next_step")."""
    name = re.sub("[-_]", "", str(getattr(value, "value", value))).lower()
    for mode in AutoresetMode:
        if mode.value.lower() == name:
            return mode
    raise ValueError(f"autoreset_mode must be 'NextStep', 'SameStep' or 'Disabled', not {value!r}")


def _get_declared_mode(env: Any) -> AutoresetMode | None:
    """Gymnasium 1.2 and ale-py write the mode into a `metadata` dict that other instances share."""
    metadata = env.metadata
    is_inherited = metadata is VectorEnv.metadata or metadata is gymnasium.Env.metadata
    mode = None if is_inherited else metadata.get("autoreset_mode")
    if mode is None or metadata is env.unwrapped.metadata:  # Otherwise a wrapper declares its own.
        mode = getattr(env.unwrapped, "autoreset_mode", mode)
    return None if mode is None else _parse_mode(mode)


def _protect_final_observations(env: SyncVectorEnv) -> None:
    """SyncVectorEnv reports a final observation without copying it, and then resets the environment."""
    for sub_env in env.envs:
        sub_env.step = partial(_step_and_copy_final_obs, sub_env.step)  # type: ignore[method-assign]


def _step_and_copy_final_obs(step: Callable[[Any], Any], action: Any) -> Any:
    obs, reward, terminated, truncated, info = step(action)
    return copy.deepcopy(obs) if terminated or truncated else obs, reward, terminated, truncated, info
