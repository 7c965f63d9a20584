"""Named tensors in one block of bytes: the aligned values, their layout as JSON, and that JSON's offset."""

import json
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.memory.base import aligned

_OFFSET_BYTES = 8


def _view_tensor(
    block: NDArray[np.uint8], dtype_name: str, shape: Sequence[int], offset: int
) -> torch.Tensor:
    """Each view has a storage of its own, since `torch.save` rejects views of one with several dtypes."""
    dtype = getattr(torch, dtype_name)
    if (count := math.prod(shape)) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(block, dtype=dtype, count=count, offset=offset).view(shape).detach()


def write_tensors(tensors: Mapping[str, torch.Tensor], allocate: Callable[[int], NDArray[np.uint8]]) -> None:
    """Copy `tensors`, from any device, into the block that `allocate(size)` returns."""
    layout: dict[str, tuple[str, list[int], int]] = {}
    size = 0
    for name, tensor in tensors.items():
        layout[name] = (str(tensor.dtype).removeprefix("torch."), list(tensor.shape), size)
        size += aligned(tensor.nbytes)
    footer = json.dumps(layout).encode() + size.to_bytes(_OFFSET_BYTES, "little")
    block = allocate(size + len(footer))
    for name, tensor in tensors.items():
        _view_tensor(block, *layout[name]).copy_(tensor.detach())
    block[size:] = np.frombuffer(footer, np.uint8)


def view_tensors(block: NDArray[np.uint8]) -> dict[str, torch.Tensor]:
    """Return tensors that share memory with `block`."""
    layout_offset = int.from_bytes(block[-_OFFSET_BYTES:].tobytes(), "little")
    layout = json.loads(block[layout_offset:-_OFFSET_BYTES].tobytes())
    with torch.inference_mode(False):  # The caller may keep them, and update them in any mode.
        return {name: _view_tensor(block, *entry) for name, entry in layout.items()}
