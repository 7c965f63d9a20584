"""Turns a column of a keyed table, as its caller gave it, into runs of bytes."""

from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from conduit_hpc.memory.base import Int64s
from conduit_hpc.table.conversion import convert_to_array, unwrap_tensor

STACK_BYTES = 4096  # Smaller steps are cheaper to stack than to copy one by one.


class Packed(NamedTuple):
    kind: str  # "scalars", "dense" or "ragged" tensors that differ only in their first axis, or "bytes"
    dtype: str
    inner: list[int]  # a cell's shape after its first axis
    lengths: Int64s  # of that axis
    pieces: list[np.ndarray]  # contiguous, and to be laid end to end


class _Part(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    content: np.ndarray


@cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _part(value: Any) -> _Part:
    if isinstance(value, torch.Tensor):
        value = unwrap_tensor("it", value)
        flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1).contiguous()
        content = flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy()
        return _Part(value.dtype, tuple(value.shape), content)
    array = np.asarray(convert_to_array("it", value), order="C")
    return _Part(_torch_dtype(array.dtype), array.shape, array)


def _parts(cell: Any) -> list[_Part]:
    """A list of large arrays is stacked without a copy on the way."""
    first = cell[0] if isinstance(cell, list) and cell else None
    if isinstance(first, torch.Tensor) or getattr(first, "nbytes", 0) >= STACK_BYTES:
        return [_Part(dtype, (1, *shape), content) for dtype, shape, content in map(_part, cell)]
    return [_part(cell)]


def _is_jagged(column: torch.Tensor) -> bool:
    return column.layout == torch.jagged and column.is_contiguous() and not isinstance(column.shape[1], int)


def _pack(column: Any) -> Packed:
    if isinstance(column, torch.Tensor) and column.is_nested:
        if not _is_jagged(column):
            return _pack(column.unbind())
        offsets = cast(Any, column).offsets().cpu().numpy()
        kind, lengths, parts = "ragged", np.diff(offsets), [_part(column.values()[offsets[0] : offsets[-1]])]
    elif isinstance(column, list | tuple) and all(isinstance(cell, bytes) for cell in column):
        lengths = np.array(list(map(len, column)))
        return Packed("bytes", "uint8", [], lengths, [np.frombuffer(cell, np.uint8) for cell in column])
    elif isinstance(column, list | tuple) and not all(map(np.isscalar, column)):
        parts = [part for cell in column for part in _parts(cell)]
        if not all(part.shape for part in parts):
            raise ValueError("it is a list, so each of its cells needs an axis")
        kind, lengths = "ragged", np.array(list(map(len, column)))
    else:
        dtype, shape, content = _part(column)
        rows, length = (*shape, 1, 1)[:2]
        kind, lengths = "dense" if len(shape) > 1 else "scalars", np.full(rows, length)
        parts = [_Part(dtype, (rows * length, *shape[2:]), content)]
    if len(forms := {(part.dtype, part.shape[1:]) for part in parts}) > 1:
        raise ValueError(f"its cells may differ only in their first axis, and have {forms}")
    dtype, inner = forms.pop()
    pieces = [part.content for part in parts]
    return Packed(kind, str(dtype).removeprefix("torch."), list(inner), lengths, pieces)


def pack(name: str, column: Any, rows: int) -> Packed:
    try:
        packed = _pack(column)
    except TypeError as error:
        raise TypeError(f"column '{name}' holds arrays of numbers, or bytes: {error}") from None
    except ValueError as error:
        raise ValueError(f"column '{name}': {error}") from None
    if not isinstance(name, str) or len(packed.lengths) != rows:
        raise ValueError(
            f"column {name!r} needs a name that is text, and {rows} rows, not {len(packed.lengths)}"
        )
    return packed
