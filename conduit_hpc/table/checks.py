"""Checks of the numbers that callers pass."""

import math
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.table.conversion import convert_to_array


def whole_number(name: str, value: Any, least: int = 1, bits: int = 63) -> int:
    """`value` as an int. A whole float such as 1e6 counts."""
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
            raise TypeError(f"{name} must be a whole number, not {value!r}")
        value = int(value)  # type: ignore[call-overload]
    if not least <= value < 2**bits:
        raise ValueError(
            f"{name} must be {f'at least {least}' if value < least else f'below 2**{bits}'}, not {value}"
        )
    return value


def real_number(name: str, value: Any) -> float:
    """`value` as a finite float that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def vector(name: str, values: Any, dtype: type[np.int64] | type[np.float64]) -> NDArray[Any]:
    """A private copy of a scalar, a vector or a column, from anywhere, as a vector."""
    array = values if type(values) is np.ndarray else convert_to_array(f"the argument {name}", values)
    if array.dtype.kind not in ("iu" if dtype is np.int64 else "iuf") and array.size:
        raise TypeError(f"{name} must be {'integers' if dtype is np.int64 else 'numbers'}, not {array.dtype}")
    if array.ndim != 1:
        if array.ndim and array.size != len(array):
            raise ValueError(f"{name} must have one value a row, not shape {list(array.shape)}")
        array = array.reshape(-1)
    if dtype is np.int64 and array.dtype.kind == "u" and (largest := int(array.max(initial=0))) >= 2**63:
        raise ValueError(f"{name} must be below 2**63, not {largest}")
    return array.astype(dtype)
