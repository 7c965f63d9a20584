"""Host and device memory behind one interface, and the gather that moves every payload byte."""

import torch

from conduit_hpc.caches import configure_cupy_cache
from conduit_hpc.memory.base import Block, Memory
from conduit_hpc.memory.host import HOST

__all__ = ["HOST", "Block", "Memory", "memory_on"]


def memory_on(device: str | torch.device) -> Memory:
    """The memory of a torch device. CuPy is loaded only if that is a GPU."""
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}") from None
    if device.type == "cpu":
        return HOST
    if device.type != "cuda":
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not '{device}'")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is '{device}', but torch sees {torch.cuda.device_count()} GPUs")

    configure_cupy_cache()

    from conduit_hpc.memory.device import DeviceMemory

    return DeviceMemory(torch.cuda.current_device() if device.index is None else device.index)
