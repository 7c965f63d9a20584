"""Decides which values of a step a table takes, and converts them to its rows."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch

from conduit_hpc.integrations.gymnasium.introspection import get_single_spaces
from conduit_hpc.integrations.gymnasium.spaces import Converter, Selection, build_converter, get_members
from conduit_hpc.integrations.gymnasium.trees import select_members
from conduit_hpc.table.interface import BaseTable

_STEP_FIELDS = ("obs", "action", "reward")
_TRANSITION_FIELDS = (*_STEP_FIELDS, "next_obs", "terminated", "truncated")


class RowFormat:
    """A table without fields takes all of a step. Another takes only its own fields."""

    def __init__(self, env: Any, table: BaseTable, info_keys: Iterable[str], is_batched: bool) -> None:
        self.observation_space, self.action_space = get_single_spaces(env)
        info_keys = _validate_info_keys(info_keys)
        self._reward_dtype = "float32"
        if schema := table._schema:
            self._selection = schema.nest([None] * len(schema.fields))
            self._check_declared_fields(info_keys)
            if any(field.name == "reward" and field.dtype == torch.float64 for field in schema.fields):
                self._reward_dtype = "float64"
        else:
            self._selection = dict.fromkeys(_STEP_FIELDS if table.view else _TRANSITION_FIELDS)
            if info_keys:
                self._selection["info"] = dict.fromkeys(info_keys)
        self.info_selection: Selection = self._selection.get("info")

        obs_selection = _merge_selections(self._selection.get("obs", {}), self._selection.get("next_obs", {}))
        action_selection = self._selection.get("action", {})
        self.convert_obs = _build_converter(self.observation_space, obs_selection, "obs", is_batched)
        self.convert_single_obs = _build_converter(self.observation_space, obs_selection, "obs", False)
        self.convert_action = _build_converter(self.action_space, action_selection, "action", is_batched)
        # `obs` and `next_obs` share one copy of an observation, which has the members of both.
        self._filtered_names = [
            name for name in ("obs", "next_obs") if self._selection.get(name, obs_selection) != obs_selection
        ]

    def convert_reward(self, reward: Any) -> Any:
        if isinstance(reward, torch.Tensor):
            return reward.detach().to(getattr(torch, self._reward_dtype))
        return np.asarray(reward, self._reward_dtype)

    def build_row(self, values: Mapping[str, Any]) -> dict[str, Any]:
        row = {name: values[name] for name in self._selection}
        for name in self._filtered_names:
            row[name] = select_members(row[name], self._selection[name])
        return row

    def _check_declared_fields(self, info_keys: list[str]) -> None:
        spaces = {"obs": self.observation_space, "next_obs": self.observation_space}
        spaces["action"] = self.action_space
        for name, selection in self._selection.items():
            if name in spaces:
                _check_members(spaces[name], selection, name)
            elif name not in _TRANSITION_FIELDS and not (name == "info" and selection):
                raise ValueError(
                    f"Record has no value for the table's field '{name}': it writes "
                    f"{', '.join(_TRANSITION_FIELDS)} and info.KEY. Write other fields with table.writer()"
                )
        if excluded_keys := [key for key in info_keys if key not in self._selection.get("info", ())]:
            warnings.warn(
                f"the table has no field 'info.{excluded_keys[0]}', so Record does not store it: "
                "add it to the table's `fields`",
                stacklevel=4,
            )


def _validate_info_keys(info_keys: Any) -> list[str]:
    keys = [info_keys] if isinstance(info_keys, str) or not isinstance(info_keys, Iterable) else [*info_keys]
    if not all(isinstance(key, str) for key in keys):
        raise TypeError(f"info must list the keys to store, such as ['success'], not {info_keys!r:.60}")
    return keys


def _check_members(space: gymnasium.Space, selection: Selection, name: str) -> None:
    members = {str(key): member for key, member in get_members(space).items()}
    if selection is None and members:
        raise ValueError(
            f"the table's field '{name}' is one array, but its space has the members {[*members]}"
        )
    for key, member_selection in (selection or {}).items():
        if key not in members:
            raise ValueError(f"the table's field '{name}.{key}' is not a member of the space {space}")
        _check_members(members[key], member_selection, f"{name}.{key}")


def _merge_selections(first: Selection, second: Selection) -> Selection:
    if first is None or second is None:
        return None
    return {key: _merge_selections(first.get(key, {}), second.get(key, {})) for key in {**first, **second}}


def _build_converter(space: gymnasium.Space, selection: Selection, name: str, is_batched: bool) -> Converter:
    return _discard_value if selection == {} else build_converter(space, selection, name, is_batched)


def _discard_value(value: Any) -> dict[str, Any]:
    return {}
