"""Fields whose rows differ in length: checked into one run of bytes, and padded again in a batch."""

from collections.abc import Sized
from typing import Any

import numpy as np
import torch

from conduit_hpc.memory import Memory
from conduit_hpc.memory.base import Int64s
from conduit_hpc.table import text
from conduit_hpc.table.field import Array, Field
from conduit_hpc.table.rows import as_bytes, moved


def element_of(field: Field) -> Field:
    return Field(field.path, field.shape[1:], field.dtype, text_type=field.text_type)


def conform(element: Field, most: int, value: Any, batched: bool) -> tuple[Array, list[int]]:
    """The bytes of all rows, end to end, and each row's share of them."""
    if element.text_type:
        return text.encode_rows(element.name, element.text_type, most, value, batched)
    if not batched:
        value = [value]
    elif isinstance(value, torch.Tensor) and value.is_nested:
        value = value.unbind()
    elif not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        raise TypeError(f"field '{element.name}' is ragged, and takes a list with an array for each row")
    parts = []
    for row in value:
        is_empty = isinstance(row, Sized) and getattr(row, "ndim", 1) == 1 and not len(row)
        part = np.empty(0, np.uint8) if is_empty else element.conform(row, batched=True)
        if len(part) > most:
            raise ValueError(f"field '{element.name}' holds at most {most:,} elements, not {len(part):,}")
        parts.append(part)
    sizes = [len(part) * element.size for part in parts]
    flats = [as_bytes(part).reshape(-1) for part in parts if len(part)]
    if devices := [flat.device for flat in flats if isinstance(flat, torch.Tensor)]:
        return torch.cat([moved(flat, devices[0]) for flat in flats]), sizes  # type: ignore[misc]
    return np.concatenate([np.empty(0, np.uint8), *flats]), sizes


def strip_padding(
    element: Field, flat: Array, sizes: list[int], lengths: torch.Tensor
) -> tuple[Array, list[int]]:
    """The result of `conform` without the zeros after a batch's `lengths`.

    It is unchanged if the caller has given the field other rows, or has written to the padding.
    """
    real_sizes = lengths.numpy(force=True) * element.size
    padded_size = int(real_sizes.max(initial=0))
    if real_sizes.ndim != 1 or not padded_size or sizes != [padded_size] * len(real_sizes):
        return flat, sizes
    is_real: Any = (np.arange(padded_size) < real_sizes[:, None]).ravel()
    if isinstance(flat, torch.Tensor):
        is_real = torch.from_numpy(is_real).to(flat.device)
    return (flat, sizes) if flat[~is_real].any() else (flat[is_real], real_sizes.tolist())


def end_to_end(memory: Memory, spans: Int64s, target: int) -> int:
    """Moves the spans (address, bytes) together, and returns their size."""
    sizes = spans[:, 1]
    ends = np.cumsum(sizes)
    memory.move(np.stack([spans[:, 0], sizes, target + ends - sizes, sizes], 1))
    return int(sizes.sum())


def spans_at(address: int, sizes: Int64s) -> Int64s:
    """The spans of rows that lie end to end."""
    return np.array([address + sizes.cumsum() - sizes, sizes]).T.copy()


def read_text(memory: Memory, spans: Int64s, axes: tuple[int, ...], text_type: text.TextType) -> Any:
    """The spans as text, in lists that are nested like these leading axes."""
    sizes = spans[:, 1]
    values = torch.empty(int(sizes.sum()), dtype=torch.uint8, device=memory.device)
    if len(values):
        end_to_end(memory, spans, values.data_ptr())
    return text.decode_rows(text_type, values.numpy(force=True), sizes.reshape(axes))


def padded(
    memory: Memory, spans: Int64s, axes: tuple[int, ...], element: Field
) -> tuple[torch.Tensor, torch.Tensor]:
    """The spans as a tensor with these leading axes, padded with zeros to the longest, and their lengths."""
    lengths = spans[:, 1] // element.size
    longest = int(lengths.max(initial=0))
    shape = (*axes, longest, *element.shape)
    if memory.on_device:
        tensor = torch.empty(shape, dtype=element.dtype, device=memory.device)
    else:  # NumPy asks for huge pages, and faulting in small ones takes longer than the copy.
        tensor = torch.from_numpy(np.empty(shape, element.carrier)).view(element.dtype)
    if room := longest * element.size:
        targets = tensor.data_ptr() + room * np.arange(len(spans))
        memory.move(np.column_stack([spans, targets, np.full(len(spans), room)]))
    return tensor, torch.from_numpy(lengths.reshape(axes)).to(memory.device, non_blocking=True)
