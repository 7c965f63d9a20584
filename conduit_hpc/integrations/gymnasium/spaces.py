"""Maps Gymnasium's spaces to fields, and copies their values as nested dicts of arrays."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from conduit_hpc.table.text import DEFAULT_MAX_BYTES

Converter = Callable[[Any], Any]
# The nested names of the selected fields. None selects everything at its level.
Selection = Mapping[str, Any] | None

_MAX_UTF8_BYTES = 4  # for one character
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def get_members(space: gymnasium.Space) -> dict[Any, gymnasium.Space]:
    """The members of a Dict or Tuple space, by key or index. Other spaces have none."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def declare_space(space: gymnasium.Space, name: str, overrides: Mapping[str, Any], prefix: str = "") -> Any:
    """The declaration of field `name`. `overrides` has the user's declarations at the same level."""
    override = {str(key): value for key, value in overrides.items()}.get(name, {})
    if members := get_members(space):
        member_overrides = override if isinstance(override, Mapping) else dict.fromkeys(map(str, members))
        return {
            str(key): declare_space(member, str(key), member_overrides, f"{prefix}{name}.")
            for key, member in members.items()
        }
    if isinstance(space, _ARRAY_SPACES):
        return {"shape": list(space.shape or ()), "dtype": np.dtype(space.dtype).name}
    if _is_text(space):
        max_bytes = (
            _MAX_UTF8_BYTES * space.max_length if isinstance(space, spaces.Text) else DEFAULT_MAX_BYTES
        )
        return {"shape": [max_bytes], "dtype": "str"}
    if override is None:
        return {}
    raise _build_unsupported_error(space, prefix + name)


def build_converter(space: gymnasium.Space, selection: Selection, name: str, is_batched: bool) -> Converter:
    """A function that copies the selected part of a value of `space`.

    It copies because environments reuse their buffers. A Tuple's members are named "0", "1" and so on.
    """
    if members := get_members(space):
        converters = {
            key: build_converter(member, selection and selection[str(key)], f"{name}.{key}", is_batched)
            for key, member in members.items()
            if selection is None or str(key) in selection
        }
        return partial(_convert_members, name, converters)
    if isinstance(space, _ARRAY_SPACES):
        return partial(convert_array, name, np.dtype(space.dtype))
    if _is_text(space):
        return convert_objects if is_batched else copy.copy
    raise _build_unsupported_error(space, name)


def convert_array(name: str, dtype: np.dtype[Any], value: Any) -> Any:
    """A copy of `value`, cast to `dtype` unless that would change more than a float's rounding."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    array = np.array(value)
    if array.dtype == dtype:
        return array
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must be an array of {dtype}, as its space declares, not {value!r:.60}")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if dtype.kind == "f":
        return cast if np.array_equal(np.isinf(cast), np.isinf(array)) else array
    return cast if np.array_equal(cast, array) else array


def convert_objects(values: Any) -> Any:
    """An array with one Python object for each environment, which can be indexed like the numeric arrays."""
    if isinstance(values, str | bytes):
        raise TypeError(f"expected one string for each environment, not {values!r:.60}")
    return np.fromiter(values, object)


def _convert_members(name: str, converters: Mapping[Any, Converter], value: Any) -> dict[str, Any]:
    converted = {}
    for key, converter in converters.items():
        try:
            member = value[key]
        except (KeyError, IndexError, TypeError):
            raise ValueError(
                f"{name} lacks the member {key!r} of its space: correct the space, "
                "or declare the table's `fields` without it"
            ) from None
        converted[str(key)] = converter(member)
    return converted


def _is_text(space: gymnasium.Space) -> bool:
    """True for `Text`, and for custom spaces of strings such as MiniGrid's `MissionSpace`."""
    return space.dtype is not None and np.dtype(space.dtype).kind == "U"


def _build_unsupported_error(space: gymnasium.Space, name: str) -> TypeError:
    return TypeError(
        f"{name} has the space {space}, and a table holds only arrays and text: "
        "declare the table's `fields` without it, or convert it with a wrapper"
    )
