"""Matches pushed state with a target, and finds every mismatch before anything is written."""

from collections.abc import Callable, Mapping, MutableMapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from conduit_hpc.locks import retry_action
from conduit_hpc.plane import module_state
from conduit_hpc.plane.casts import CastChecker, check_cast, may_overflow
from conduit_hpc.plane.module_state import COMPILED_CHILD, EXTRA_STATE, PARALLEL_CHILD, strip_wrappers
from conduit_hpc.plane.state import convert_array, get_entries, is_numeric_array, is_tensordict

Step = Callable[[], object]


class LoadPlan:
    """The constructor and `check_casts` raise ValueError for a mismatch, and only `apply` changes the target.

    `needs_private_state` is false if the plan only copies values, and no later version with the same layout
    could fail. It may then read shared memory, since a retry repairs whatever a concurrent push tore.
    """

    def __init__(self, target: Any, state: Mapping[Any, Any]) -> None:
        self.needs_private_state = False
        self.is_committed = False  # whether an exception from `apply` may have left the target half written
        self._casts: list[tuple[str, torch.Tensor, torch.dtype]] = []
        self._custom_loads: list[tuple[nn.Module, Step]] = []  # which may fail, and so run first
        self._steps: list[Step] = []
        if isinstance(target, Mapping):
            self._plan_mapping(target, state, "")
        else:
            self._plan_module(target, state, "")

    def check_casts(self) -> None:
        for name, values, dtype in self._casts:
            check_cast(name, values, dtype)

    def apply(self) -> None:
        backups = [module_state.ModuleBackup(module) for module, _ in self._custom_loads]
        try:
            for _, load_module in self._custom_loads:
                load_module()
            self.is_committed = True
        except BaseException:
            for backup in backups:
                retry_action(backup.restore_module)
            raise
        self.finish_load()

    def finish_load(self) -> None:
        """Run the part of `apply` that follows the commit. It is idempotent."""
        for step in self._steps:
            step()

    def _plan_module(self, module: nn.Module, state: Mapping[Any, Any], prefix: str) -> None:
        module = module_state.unwrap_module(module)
        current = module.state_dict()
        metadata = getattr(state, "_metadata", None)
        state = _flatten_state(state, current)
        wrapper_prefix = f"{PARALLEL_CHILD}."
        if PARALLEL_CHILD not in module._modules and all(key.startswith(wrapper_prefix) for key in state):
            state = {key.removeprefix(wrapper_prefix): value for key, value in state.items()}
            metadata = metadata and {
                f"{name}.".removeprefix(wrapper_prefix)[:-1]: entry for name, entry in metadata.items()
            }
        state_dict: Any = module_state.restore_wrappers(state, metadata, module, current)
        is_custom = module_state.has_custom_loading(module)
        tensors = {
            key: value
            for key, value in current.items()
            if isinstance(value, torch.Tensor) and key.rpartition(".")[2] != EXTRA_STATE
        }
        for key, tensor in tensors.items():
            _check_storage(prefix + key, tensor)
            if is_numeric_array(state_dict.get(key)):
                state_dict[key] = convert_array(state_dict[key])
        mismatch = None
        try:
            _check_keys(current, state_dict, prefix)
            for key, tensor in tensors.items():
                self._match_tensor(prefix + key, state_dict[key], tensor)
        except ValueError as error:
            if not is_custom:
                raise
            mismatch = error  # Custom code may rename, resize or convert.
            self._casts = [cast for cast in self._casts if not cast[0].startswith(prefix)]
        is_inference = any(
            tensor.is_inference() for tensor in tensors.values() if not nn.parameter.is_lazy(tensor)
        )
        if is_custom:
            self.needs_private_state = True
            self._custom_loads.append(
                (module, partial(_load_custom_module, module, state_dict, is_inference, mismatch))
            )
        else:
            self._steps.append(partial(_load_module, module, state_dict, is_inference))

    def _plan_mapping(self, target: Any, state: Mapping[Any, Any], prefix: str) -> None:
        while list(target.keys()) == [COMPILED_CHILD]:
            target = target[COMPILED_CHILD]
        entries = get_entries(target)
        if not entries and get_entries(state):
            self._plan_fill(target, state, prefix)
            return
        keys = {strip_wrappers(key): key for key in entries}
        state = _regroup_state(state, keys)
        for name, key in keys.items():
            if isinstance(entries[key], Mapping) and not get_entries(entries[key]):
                state.setdefault(name, {})  # A flat state has no key for a submodule without tensors.
        _check_keys(keys, state, prefix)
        for name, key in keys.items():
            self._plan_item(target, key, entries[key], state[name], f"{prefix}{name}")

    def _plan_fill(self, target: Any, state: Mapping[Any, Any], prefix: str) -> None:
        _check_mutable(target, prefix[:-1] or "target")
        self.needs_private_state = True
        self._steps.append(partial(target.update, dict(get_entries(state))))
        if hasattr(state, "_metadata") and hasattr(target, "__dict__") and isinstance(target, dict):
            self._steps.append(partial(setattr, target, "_metadata", state._metadata))

    def _plan_item(self, parent: Any, key: Any, target: Any, pushed: Any, name: str) -> None:
        if isinstance(target, Mapping | nn.Module):
            if not isinstance(pushed, Mapping):
                raise _make_type_mismatch(name, pushed, target)
            if isinstance(target, Mapping):
                self._plan_mapping(target, pushed, f"{name}.")
            else:
                self._plan_module(target, pushed, f"{name}.")
        elif _is_array_target(target):
            self._plan_copy(parent, key, target, pushed, name)
        elif isinstance(target, list | tuple) and _contains_arrays(target):
            if not isinstance(pushed, list | tuple) or len(pushed) != len(target):
                raise _make_type_mismatch(name, pushed, target)
            self._plan_sequence(parent, key, target, pushed, name)
        elif _is_same_value(target, pushed):
            self.needs_private_state |= not _is_mutable(parent)  # A later version's value may differ.
        else:
            if _contains_arrays(pushed) and isinstance(target, int | float | complex | str | bytes):
                raise _make_type_mismatch(name, pushed, target)
            _check_mutable(parent, name)
            self.needs_private_state |= _contains_arrays(pushed)
            self._steps.append(partial(parent.__setitem__, key, pushed))

    def _plan_sequence(self, parent: Any, key: Any, target: Any, pushed: Any, name: str) -> None:
        items = target if isinstance(target, list) else list(target)
        for index, item in enumerate(target):
            self._plan_item(items, index, item, pushed[index], f"{name}.{index}")
        if isinstance(target, tuple) and not all(_is_array_target(item) for item in target):
            _check_mutable(parent, name)
            make_tuple = getattr(target, "_make", tuple)
            self._steps.append(lambda: parent.__setitem__(key, make_tuple(items)))

    def _plan_copy(self, parent: Any, key: Any, target: Any, pushed: Any, name: str) -> None:
        if is_numeric_array(pushed) or isinstance(pushed, int | float | complex):
            pushed = np.asarray(pushed)
            pushed = convert_array(pushed) if is_numeric_array(pushed) else pushed
        if isinstance(target, np.ndarray):
            if not target.flags.writeable:
                raise ValueError(f"'{name}' is a read-only array in the target")
            dtype = getattr(torch, target.dtype.name)
            self._match_tensor(name, pushed, torch.empty(target.shape, dtype=dtype, device="meta"))
            self._steps.append(lambda: np.copyto(target, pushed.to(dtype).numpy()))
            return
        _check_storage(name, target)
        self._match_tensor(name, pushed, target)
        # A TensorDict's entries may be temporary copies, as in a lazy stack.
        write = partial(parent.set_, key) if is_tensordict(parent) else target.copy_
        self._steps.append(partial(_write_tensor, write, pushed, target.is_inference()))

    def _match_tensor(self, name: str, pushed: Any, target: torch.Tensor) -> None:
        if not isinstance(pushed, torch.Tensor):
            raise _make_type_mismatch(name, pushed, target)
        shape = pushed.shape if nn.parameter.is_lazy(target) else target.shape
        if pushed.shape != shape or not torch.can_cast(pushed.dtype, target.dtype):
            raise ValueError(
                f"'{name}' was pushed as {pushed.dtype}{list(pushed.shape)}, "
                f"but the target has {target.dtype}{list(shape)}"
            )
        if may_overflow(pushed.dtype, target.dtype):
            self.needs_private_state = True
            self._casts.append((name, pushed, target.dtype))


def _write_tensor(write: Callable[[torch.Tensor], object], values: torch.Tensor, is_inference: bool) -> None:
    with torch.inference_mode(is_inference), torch.no_grad():
        write(values)


def _load_module(module: nn.Module, state: Mapping[str, Any], is_inference: bool) -> None:
    with torch.inference_mode(is_inference), torch.no_grad():
        module.load_state_dict(state)


def _load_custom_module(
    module: nn.Module, state: Mapping[str, Any], is_inference: bool, mismatch: ValueError | None
) -> None:
    try:
        with CastChecker() if mismatch else nullcontext():
            _load_module(module, state, is_inference)
    except RuntimeError as error:
        if mismatch is None:
            raise
        raise ValueError(f"{mismatch}. {error}") from None


def _flatten_state(state: Mapping[Any, Any], module_keys: Mapping[str, Any], prefix: str = "") -> Any:
    """Join nested keys with dots, except within a value that the module takes as a whole."""
    flat_state: dict[str, Any] = {}
    for key, value in get_entries(state).items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and name not in module_keys and not name.endswith(EXTRA_STATE):
            flat_state |= _flatten_state(value, module_keys, f"{name}.")
        else:
            flat_state[strip_wrappers(name)] = value
    return flat_state


def _regroup_state(state: Mapping[Any, Any], keys: Mapping[Any, Any]) -> dict[Any, Any]:
    """Nest or flatten dotted names until they are `keys`, where that is possible."""
    regrouped: dict[Any, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    pending = list(get_entries(state).items())
    for key, value in pending:
        key = strip_wrappers(key)
        if key in keys or not isinstance(key, str):
            regrouped[key] = value
        elif splits := [split for split in module_state.iterate_prefixes(key) if split[0] in keys]:
            prefix, rest = splits[0]
            groups.setdefault(prefix, {})[rest] = value
        elif isinstance(value, Mapping):
            prefix = f"{key}." if key else ""
            pending += [(f"{prefix}{child}", item) for child, item in get_entries(value).items()]
        else:
            regrouped[key] = value
    for prefix, group in groups.items():
        if prefix in regrouped:  # which leaves them to be reported as unexpected
            regrouped |= {f"{prefix}.{rest}": value for rest, value in group.items()}
        else:
            regrouped[prefix] = group
    return regrouped


def _check_keys(target: Mapping[Any, Any], state: Mapping[Any, Any], prefix: str) -> None:
    if mismatched_keys := target.keys() ^ state.keys():
        key = min(mismatched_keys, key=str)
        raise ValueError(
            f"'{prefix}{key}' is in {'the target' if key in target else 'the pushed weights'} alone"
        )


def _check_storage(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta:
        raise ValueError(
            f"'{name}' is on the meta device in the target, which stores no values: use to_empty()"
        )
    if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_contiguous():
        return
    if any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
        raise ValueError(f"'{name}' is an expanded tensor in the target, whose elements share memory")


def _is_mutable(container: Any) -> bool:
    return isinstance(container, MutableMapping | list) and not getattr(container, "is_locked", False)


def _check_mutable(container: Any, name: str) -> None:
    if not _is_mutable(container):
        raise ValueError(f"'{name}' cannot be assigned in an immutable {type(container).__name__}")


def _is_array_target(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and is_numeric_array(value))


def _contains_arrays(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = get_entries(value).values()
    elif isinstance(value, str | bytes | bytearray | np.ndarray) or not hasattr(value, "__contains__"):
        return _is_array_target(value) or isinstance(value, nn.Module)
    return isinstance(value, torch.Tensor) or any(_contains_arrays(item) for item in value)


def _is_same_value(target: object, pushed: object) -> bool:
    """Such an entry needs no assignment, which a locked TensorDict would reject."""
    return type(target) is type(pushed) and isinstance(target, str | bytes | int | None) and target == pushed


def _make_type_mismatch(name: str, pushed: object, target: object) -> ValueError:
    descriptions = [
        f"{type(value).__name__} of length {len(value)}"
        if isinstance(value, list | tuple)
        else type(value).__name__
        for value in (pushed, target)
    ]
    return ValueError(f"'{name}' was pushed as {descriptions[0]}, but the target has {descriptions[1]}")
