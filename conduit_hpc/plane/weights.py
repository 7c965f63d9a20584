"""Copies a module's or a mapping's state into a node's weight buffers, and out of them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.locks import retry_action
from conduit_hpc.plane.load_plan import LoadPlan
from conduit_hpc.plane.module_state import get_module_state
from conduit_hpc.plane.state import compute_layout_digest, decode_state, encode_state, get_entries
from conduit_hpc.transport.tensor_block import view_tensors, write_tensors
from conduit_hpc.transport.weight_buffers import LAYOUT_ID_BYTES, VersionView, WeightBuffers

Weights = torch.nn.Module | Mapping[Any, Any]
_LAYOUT_ID = "layout_id"  # the first tensor of a block, where WeightBuffers reads it


def check_weights_type(parameter_name: str, weights: object) -> None:
    if not isinstance(weights, torch.nn.Module | Mapping):
        raise TypeError(f"{parameter_name} must be a module or a mapping, not {type(weights).__name__}")


def encode_weights(source: Weights, *, allow_empty: bool) -> dict[str, torch.Tensor]:
    state = source if isinstance(source, Mapping) else get_module_state(source)
    tensors = encode_state(state, "source", get_module_state)  # which rejects a mapping that contains itself
    if not allow_empty and not _has_values(state):
        raise ValueError(
            f"source is a {type(source).__name__} without any state, so there is nothing to push"
        )
    return tensors


def _has_values(state: Mapping[Any, Any]) -> bool:
    mappings = [state]
    for mapping in mappings:
        for value in get_entries(mapping).values():
            if not isinstance(value, Mapping):
                return True
            mappings.append(value)
    return False


def publish_weights(buffers: WeightBuffers, version: int, tensors: Mapping[str, torch.Tensor]) -> None:
    layout_id = bytearray(compute_layout_digest(tensors)[:LAYOUT_ID_BYTES])
    write_tensors(
        {_LAYOUT_ID: torch.frombuffer(layout_id, dtype=torch.uint8), **tensors}, buffers.begin_write
    )
    buffers.commit_write(version)


def view_weights(content: NDArray[np.uint8]) -> dict[str, torch.Tensor]:
    """Return the tensors that were passed to `publish_weights`. They share memory with `content`."""
    tensors = view_tensors(content)
    del tensors[_LAYOUT_ID]
    return tensors


class WeightPull:
    """One pull, which loads the newest version into `target` and passes its number to `on_loaded`.

    Once it has begun to write, it finishes despite an exception, so that the target has no mix of versions.
    """

    def __init__(self, buffers: WeightBuffers, target: Weights, on_loaded: Callable[[int], object]) -> None:
        self._buffers = buffers
        self._target = target
        self._on_loaded = on_loaded

    def run(self) -> int:
        return self._buffers.read_directly(self._load_view) or self._load_copy(*self._buffers.copy_newest())

    def _load_view(self, view: VersionView) -> int:
        """Return 0, with the target unchanged, if it needs a private copy or a push has reused the buffer."""
        try:
            plan = LoadPlan(self._target, decode_state(view_weights(view.content), separate_tied=False))
        except Exception:
            if view.is_intact():
                raise
            return 0
        if plan.needs_private_state or not view.is_intact():
            return 0
        try:
            plan.apply()
            if not view.is_intact():
                return self._repair_target()
            self._on_loaded(view.version)
            return view.version
        except BaseException:
            if plan.is_committed:
                retry_action(self._repair_target)
            raise

    def _repair_target(self) -> int:
        return self._load_copy(*self._buffers.copy_same_layout())

    def _load_copy(self, version: int, content: NDArray[np.uint8]) -> int:
        plan = LoadPlan(self._target, decode_state(view_weights(content)))
        plan.check_casts()
        try:
            plan.apply()
            self._on_loaded(version)
            return version
        except BaseException:
            if plan.is_committed:
                retry_action(plan.finish_load)
                retry_action(self._on_loaded, version)
            raise
