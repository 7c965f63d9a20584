"""Reads a batch's `info` in each layout that environments use.

It is a list with a dict for each row, or a dict. In a dict, an entry is a batch, or a sequence with one
object for each row, and an optional mask `_KEY` marks the rows that have it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from conduit_hpc.integrations.gymnasium.spaces import Converter
from conduit_hpc.integrations.gymnasium.trees import Bools, Indices, convert_to_numpy, stack_rows, take_rows

FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")


def enable_dtype_promotion(env: Any) -> None:
    """Gymnasium's vectors cast an entry to the first environment's type, so 0.5 after an int becomes 0."""
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):
        env._add_info = partial(_promote_and_add_info, env._add_info)  # type: ignore[method-assign]


def _promote_and_add_info(add_info: Callable[..., Any], batch: Any, info: Any, env_index: int) -> Any:
    for key, value in info.items():
        column = batch.get(key)
        if isinstance(column, np.ndarray) and isinstance(value, int | float | np.number | np.ndarray):
            dtype = np.asarray(value).dtype
            if column.dtype.kind in "biuf" and dtype.kind in "biuf":
                batch[key] = column.astype(np.result_type(column, value), copy=False)
    return add_info(batch, info, env_index)


def find_rows_with(info: Any, key: str, row_count: int) -> Bools:
    """A mask of the rows that have entry `key`."""
    if _is_row_sequence(info):
        return np.array([row is not None and row.get(key) is not None for row in info], bool)
    if (entry := info.get(key)) is None:
        return np.zeros(row_count, bool)
    if (mask := info.get(f"_{key}")) is not None:
        return convert_to_numpy(mask).astype(bool)
    if _is_row_sequence(entry):
        return np.array([value is not None for value in entry], bool)
    return np.ones(row_count, bool)


def get_entry(info: Any, key: str) -> Any:
    """Entry `key` of all rows, in either layout, or None."""
    if not _is_row_sequence(info):
        return info.get(key)
    values = [None if row is None else row.get(key) for row in info]
    return values if [value for value in values if value is not None] else None


def get_integers(info: Any, key: str, row_count: int) -> Indices | None:
    """Entry `key` if it has one integer for each row, or None."""
    if (entry := get_entry(info, key)) is None or not find_rows_with(info, key, row_count).all():
        return None
    values = convert_to_numpy(entry)
    return values.astype(np.int64) if values.shape == (row_count,) and values.dtype.kind in "iu" else None


def find_final_obs_key(info: Any, rows: Indices, row_count: int) -> str | None:
    """The key under which any of `rows` has a final observation."""
    return next((key for key in FINAL_OBS_KEYS if find_rows_with(info, key, row_count)[rows].any()), None)


def read_observations(entry: Any, rows: Indices, convert_one: Converter, convert_batch: Converter) -> Any:
    if _is_row_sequence(entry):
        return stack_rows([convert_one(entry[row]) for row in rows])
    return take_rows(convert_batch(entry), rows)


def read_values(info: Any, selection: Any, rows: Indices, row_count: int, name: str = "info") -> Any:
    """The selected entries of `rows`, as a batch. Raises ValueError if a row lacks one."""
    if selection is None:  # Everything below a selected key, but the masks.
        keys = info[rows[0]] if _is_row_sequence(info) else info
        selection = {key: None for key in keys if not (key.startswith("_") and key[1:] in keys)}
    values = {}
    for key, member_selection in selection.items():
        if not find_rows_with(info, key, row_count)[rows].all():
            raise build_missing_key_error(name, key)
        entry, entry_name = get_entry(info, key), f"{name}[{key!r}]"
        if isinstance(entry[rows[0]] if _is_row_sequence(entry) else entry, Mapping):
            values[key] = read_values(entry, member_selection, rows, row_count, entry_name)
        elif _is_row_sequence(entry):
            values[key] = stack_rows([entry[row] for row in rows])
        elif np.shape(entry)[:1] == (row_count,):
            values[key] = (entry if isinstance(entry, torch.Tensor) else np.asarray(entry))[rows]
        else:
            raise ValueError(
                f"{entry_name} has shape {list(np.shape(entry))}, "
                f"not a value for each of {row_count} environments: remove it from `info`"
            )
    return values


def read_single_values(info: Any, selection: Any, name: str = "info") -> Any:
    """The selected entries of a single environment's info."""
    if selection is None or not isinstance(info, Mapping):
        return info
    if missing_keys := [key for key in selection if info.get(key) is None]:
        raise build_missing_key_error(name, missing_keys[0])
    return {key: read_single_values(info[key], selection[key], f"{name}[{key!r}]") for key in selection}


def build_missing_key_error(name: str, key: str) -> ValueError:
    return ValueError(
        f"{name} has no {key!r} at this step, and every row needs it: "
        "remove it from Record's `info` and the table's `fields`, or give it a default in a wrapper"
    )


def _is_row_sequence(value: Any) -> bool:
    if isinstance(value, tuple):  # Other tuples are batches of a Tuple space.
        return all(item is None or isinstance(item, Mapping | str) for item in value)
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object)
