"""Converts callers' values to arrays, and rejects those that NumPy would silently turn into wrong numbers."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# Values of these types need no inspection. An array of objects is never converted to numbers.
_PLAIN_TYPES = frozenset(
    {bool, int, float, complex, str, bytes, bytearray, memoryview, range, np.ndarray, torch.Tensor}
    | set(np.sctypeDict.values())
)
_CONVERSION_ERRORS = (ValueError, TypeError, RuntimeError, OverflowError)
_MAX_ARRAY_AXES = 64
_MAX_EXACT_FLOAT64 = 2**53


def check_elements(subject: str, value: Any, depth: int = 0) -> None:
    """Rejects masked values and mappings at any depth of nested sequences. `subject` names `value`."""
    if type(value) in _PLAIN_TYPES or isinstance(value, str):
        return
    if isinstance(value, Sequence):
        if depth == _MAX_ARRAY_AXES:
            raise ValueError(f"{subject} is nested more than {_MAX_ARRAY_AXES} levels deep")
        if not _PLAIN_TYPES.issuperset(map(type, value)):
            for element in value:
                check_elements(subject, element, depth + 1)
    elif isinstance(value, Mapping):  # NumPy converts one that is not a dict to an array of its keys.
        raise TypeError(f"{subject} holds values, not a mapping such as {type(value).__name__}")
    elif _is_masked(value) or (depth and _converts_to_masked(value)):
        raise ValueError(f"{subject} has masked values, which a table cannot hold")


def unwrap_tensor(subject: str, tensor: torch.Tensor) -> torch.Tensor:
    """The dense tensor with the values of `tensor`."""
    if isinstance(tensor, torch.masked.MaskedTensor):
        check_elements(subject, tensor)
        tensor = tensor.get_data()
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        raise TypeError(f"{subject} needs a dense tensor that holds values")
    return tensor


def convert_to_array(subject: str, value: Any) -> NDArray[Any]:
    """Like `np.asarray`, but it reads tensors on any device, and drops no mask and no digit of an integer."""
    if isinstance(value, torch.Tensor):
        tensor = unwrap_tensor(subject, value)
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)
    if type(value) in _PLAIN_TYPES:
        return np.asarray(value)
    check_elements(subject, value)
    try:
        array = np.asanyarray(value)
        if array.dtype == np.float64 and isinstance(value, Sequence):
            array = _restore_integers(value, array)
    except _CONVERSION_ERRORS as error:
        raise ValueError(f"{subject} is not an array of numbers: {error}") from None
    check_elements(subject, array)  # `__array__` may return a masked array.
    return np.asarray(array)


def _is_masked(value: Any) -> bool:
    if isinstance(value, torch.masked.MaskedTensor):
        return not value.get_mask().to_dense().all()
    if hasattr(type(value), "null_count"):  # Arrow's property and Polars' method. NumPy converts null to NaN.
        return bool(np.any(value.null_count() if callable(value.null_count) else value.null_count))
    if hasattr(type(value), "isna"):  # In pandas, only extension dtypes distinguish a missing value from NaN.
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        return any(not isinstance(column.dtype, np.dtype) and column.isna().any() for column in columns)
    return bool(np.ma.is_masked(value))


def _converts_to_masked(element: Any) -> bool:
    """For an element of a sequence, NumPy drops the mask of the array that `__array__` returns."""
    if isinstance(element, np.ndarray | torch.Tensor) or not hasattr(element, "__array__"):
        return False
    try:
        return bool(np.ma.is_masked(np.asanyarray(element)))
    except _CONVERSION_ERRORS:  # The conversion of the sequence reports it.
        return False


def _restore_integers(value: Sequence[Any], floats: NDArray[np.float64]) -> NDArray[Any]:
    """NumPy promotes a mix of int64 and uint64, such as [1, 2**63], to float64, which rounds large values."""
    if not (abs(floats) >= _MAX_EXACT_FLOAT64).any():
        return floats
    elements = [np.asarray(element).item() for element in np.array(value, object).flat]
    if not all(isinstance(element, Integral) for element in elements):
        return floats
    return np.array(elements, np.int64 if min(elements) < 0 else np.uint64).reshape(floats.shape)
