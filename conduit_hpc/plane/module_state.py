"""A module's state under names that do not depend on torch.compile or data-parallel wrappers."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from conduit_hpc.plane.state import make_state_dict

COMPILED_CHILD = "_orig_mod"
PARALLEL_CHILD = "module"
EXTRA_STATE = "_extra_state"


def _get_wrapped_name(module: nn.Module) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return PARALLEL_CHILD
    return COMPILED_CHILD if COMPILED_CHILD in module._modules else None


def unwrap_module(module: nn.Module) -> nn.Module:
    while name := _get_wrapped_name(module):
        module = module.get_submodule(name)
    return module


def strip_wrappers(key: Any, root: nn.Module | None = None) -> Any:
    """Remove the wrappers' parts from a dotted key. Only `root` can tell that a part `module` is one."""
    if not isinstance(key, str) or (COMPILED_CHILD not in key and PARALLEL_CHILD not in key):
        return key
    parts = []
    module = root
    for part in key.split("."):
        if part != COMPILED_CHILD and (module is None or part != _get_wrapped_name(module)):
            parts.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(parts)


def get_module_state(module: nn.Module) -> Mapping[str, Any]:
    """Return `state_dict()` as it would be without wrappers."""
    module = unwrap_module(module)
    state = module.state_dict()
    metadata = getattr(state, "_metadata", None)
    return make_state_dict(
        [(strip_wrappers(key, module), value) for key, value in state.items()],
        # A wrapped module comes after its wrapper, and so replaces its entry.
        metadata and {strip_wrappers(name, module): entry for name, entry in metadata.items()},
    )


def iterate_prefixes(key: str) -> Iterator[tuple[str, str]]:
    """Yield each split of a dotted key into a prefix and the rest, longest prefix first."""
    index = len(key)
    while (index := key.rfind(".", 0, index)) > 0:
        yield key[:index], key[index + 1 :]


def restore_wrappers(
    state: Mapping[str, Any], metadata: Any, module: nn.Module, module_keys: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return `state` and its `metadata` under the names that `module` has for them."""
    keys = {strip_wrappers(key): key for key in module_keys}  # as in a pushed `state_dict()` with wrappers
    keys |= {strip_wrappers(key, module): key for key in module_keys}
    names = [name for name, _ in module.named_modules(remove_duplicate=False)]
    prefixes = {strip_wrappers(name, module): name for name in names}

    def translate_key(key: str) -> str:
        if key in keys:
            return keys[key]
        for prefix, rest in iterate_prefixes(key):  # A load hook may rename it.
            if prefix in prefixes:
                return f"{prefixes[prefix]}.{rest}"
        return key

    if metadata is not None:
        stripped = {strip_wrappers(name): entry for name, entry in metadata.items()}
        entries = {
            name: stripped.get(strip_wrappers(name), stripped.get(strip_wrappers(name, module), {}))
            for name in names
        }
        # `load_state_dict(assign=True)` leaves this flag behind. It would alias the parameters to `state`.
        metadata = {name: {**entry, "assign_to_params_buffers": False} for name, entry in entries.items()}
    return make_state_dict([(translate_key(key), value) for key, value in state.items()], metadata)


def _is_defined_by_torch(function: Any) -> bool:
    function = getattr(function, "hook", function)  # Load hooks are stored in a wrapper.
    return getattr(function, "__module__", "").startswith("torch.nn.modules.")


def has_custom_loading(module: nn.Module) -> bool:
    """Return whether loading runs code that may keep, change or reject its input, or accept other keys."""
    return any(
        not _is_defined_by_torch(function)
        for submodule in module.modules()
        for function in (
            type(submodule).load_state_dict,
            type(submodule)._load_from_state_dict,
            type(submodule).set_extra_state,
            *submodule._load_state_dict_pre_hooks.values(),
            *submodule._load_state_dict_post_hooks.values(),
        )
    )


class ModuleBackup:
    """Restores parameters, buffers and extra state without the load hooks, which may be what has failed."""

    def __init__(self, module: nn.Module) -> None:
        self._registries: list[tuple[Any, Any]] = [
            (registry, dict(registry))
            for submodule in module.modules()
            for registry in (submodule._parameters, submodule._buffers)
            if isinstance(registry, dict)
        ]
        self._tensors = [
            (tensor, tensor.data, tensor.detach().to("cpu", copy=True))
            for tensor in (*module.parameters(), *module.buffers())
            if not nn.parameter.is_lazy(tensor) and not tensor.is_meta
        ]
        self._extra_states = [
            (submodule, copy.deepcopy(submodule.get_extra_state()))
            for submodule in module.modules()
            if not _is_defined_by_torch(type(submodule).get_extra_state)
            and not _is_defined_by_torch(type(submodule).set_extra_state)
        ]

    def restore_module(self) -> None:
        for registry, entries in self._registries:
            registry.clear()
            registry.update(entries)
        for tensor, data, values in self._tensors:
            with torch.inference_mode(tensor.is_inference()):
                if not torch.equal(data.cpu(), values):  # An expanded buffer cannot be written.
                    data.copy_(values)
                tensor.data = data
        for submodule, extra_state in self._extra_states:
            submodule.set_extra_state(extra_state)
