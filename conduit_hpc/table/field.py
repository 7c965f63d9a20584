"""One field of a row, and which values it accepts."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.table.conversion import convert_to_array, unwrap_tensor
from conduit_hpc.table.text import DEFAULT_MAX_BYTES, TextType, infer_text_type

Array = NDArray[Any] | torch.Tensor

_NUMPY_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
)
_TO_NUMPY = {getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split()}
_NUMPY_DTYPES = frozenset(_TO_NUMPY.values())
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_BOOL, _INTEGER, _FLOAT, _COMPLEX = range(4)  # A field takes values of its own kind or a lower one.
_KINDS = {"b": _BOOL, "u": _INTEGER, "i": _INTEGER, "f": _FLOAT, "c": _COMPLEX}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _kind(dtype: torch.dtype) -> int:
    if dtype.is_complex:
        return _COMPLEX
    return _FLOAT if dtype.is_floating_point else _BOOL if dtype == torch.bool else _INTEGER


def _is_packed(dtype: torch.dtype) -> bool:
    """Such a dtype has several values in each element, and converts to no other."""
    return _name(dtype).endswith("_x2")


def _range(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype == torch.bool:
        return 0, 1
    if _is_packed(dtype):
        return 0, 0
    limits = torch.iinfo(dtype) if _kind(dtype) == _INTEGER else torch.finfo(dtype)
    return limits.min, limits.max


def dtype_from(spec: Any, field: str) -> torch.dtype:
    """A torch dtype from itself, a name or a NumPy dtype."""
    if isinstance(spec, np.dtype | type):
        spec = np.dtype(spec).name
    dtype = vars(torch).get(spec.lower().removeprefix("torch.")) if isinstance(spec, str) else spec
    if not isinstance(dtype, torch.dtype) or not (dtype in _TO_NUMPY or _kind(dtype) >= _FLOAT):
        raise TypeError(
            f"field '{field}': {spec!r} is not a dtype of numbers, such as float32, int64 or bool"
        )
    return dtype


def _as_array(value: Any, field: str) -> Array:
    if type(value) is np.ndarray and value.dtype in _NUMPY_DTYPES:
        return value
    if isinstance(value, torch.Tensor):
        return unwrap_tensor(f"field '{field}'", value)
    array = convert_to_array(f"field '{field}'", value)
    if array.dtype.newbyteorder("=") in _NUMPY_DTYPES:
        return array
    if isinstance(dtype := vars(torch).get(array.dtype.name), torch.dtype):  # JAX's bfloat16 and kin
        return torch.from_numpy(array.copy().view(_TO_NUMPY[_BITS[dtype.itemsize]])).view(dtype)
    if isinstance(value, int):
        raise ValueError(f"field '{field}': {value} does not fit in 64 bits")
    raise TypeError(f"field '{field}' holds numbers, not {type(value).__name__} of dtype {array.dtype}")


class Field:
    """A ragged field's first axis is the most elements that a row may have.

    A text field is a ragged field of uint8 whose `text_type` is `str` or `bytes`.
    """

    def __init__(
        self,
        path: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        ragged: bool = False,
        text_type: TextType | None = None,
    ) -> None:
        self.path, self.shape, self.dtype, self.ragged = path, shape, dtype, ragged
        self.text_type = text_type
        self.name = ".".join(path)
        self.dtype_name = text_type.__name__ if text_type else _name(dtype)
        self.size = math.prod(shape) * dtype.itemsize
        # Dtypes that NumPy lacks, such as bfloat16, are carried as integers with the same bits.
        self.in_numpy = dtype in _TO_NUMPY
        self.carrier = _TO_NUMPY[dtype if self.in_numpy else _BITS[dtype.itemsize]]
        self._kind = _kind(dtype)
        self.low, self.high = _range(dtype)
        # Scalars of these types are stored faithfully if they are in range.
        self._scalars: set[type] = {float, np.float64} if self._kind == _FLOAT else set()
        self._scalars |= {bool, int, self.carrier.type} if self._kind < _COMPLEX else set()
        self._has_infinity = "fn" not in _name(dtype)

    @classmethod
    def for_text(
        cls, path: tuple[str, ...], text_type: TextType, max_bytes: int = DEFAULT_MAX_BYTES
    ) -> "Field":
        return cls(path, (max_bytes,), torch.uint8, ragged=True, text_type=text_type)

    @classmethod
    def like(cls, path: tuple[str, ...], value: Any, batched: bool) -> "Field":
        """The field that holds `value`. Python's floats become float32, as they do in torch."""
        if text_type := infer_text_type(value):
            return cls.for_text(path, text_type)
        name = ".".join(path)
        array = _as_array(value, name)
        dtype = dtype_from(array.dtype, name)
        if not hasattr(value, "dtype") and _kind(dtype) >= _FLOAT:
            first = value
            while isinstance(first, list | tuple) and first:
                first = first[0]
            if not hasattr(first, "dtype"):
                dtype = torch.complex64 if dtype.is_complex else torch.float32
        return cls(path, tuple(array.shape[batched:]), dtype)

    def conform(self, value: Any, batched: bool = False) -> Array:
        """`value` in this field's dtype and contiguous: a carrier array, or a tensor if it is on a GPU.

        Refuses what would change on the way, other than by a float's rounding.
        """
        kind = type(value)
        if (
            kind in self._scalars
            and self.in_numpy
            and not (batched or self.shape)
            and self.low <= value <= self.high
        ):
            return np.array(value, self.carrier)
        array = _as_array(value, self.name)
        if array.shape[batched:] != self.shape or array.ndim < batched:
            expected = ("rows", *self.shape) if batched else self.shape
            raise ValueError(
                f"field '{self.name}' has shape {list(array.shape)}, not [{', '.join(map(str, expected))}]"
            )
        if isinstance(array, np.ndarray):
            if self.in_numpy:
                return self._cast_array(array)
            array = torch.from_numpy(np.array(array, array.dtype.newbyteorder("=")))
        if array.dtype is not self.dtype:
            array = self._cast_tensor(array.detach())
        if array.is_cuda:
            if array.numel() and not array.data_ptr():  # A wrapper such as DTensor has no memory of its own.
                raise TypeError(f"field '{self.name}' needs a dense tensor, not {type(array).__name__}")
            return array.resolve_conj().resolve_neg().contiguous()
        if not self.in_numpy:
            array = array.detach().resolve_conj().resolve_neg().view(_BITS[self.dtype.itemsize])
        return np.asarray(array.numpy(force=True), order="C")

    def numbers(self, column: Array) -> NDArray[Any]:
        """A conformed column on the host, in a dtype that NumPy can compute with."""
        if isinstance(column, np.ndarray):
            if self.in_numpy:
                return column
            column = torch.from_numpy(column.copy()).view(self.dtype)
        return (column if self.in_numpy else column.float()).numpy(force=True)

    def _check_kind(self, kind: int, dtype: object) -> None:
        if kind > max(self._kind, _INTEGER):
            raise TypeError(
                f"field '{self.name}' holds {_name(self.dtype)}, so it cannot take {dtype} values"
            )

    def _check_range(self, values: NDArray[Any]) -> None:
        if values.dtype.kind == "c":
            values = np.stack([values.real, values.imag])
        if values.dtype.kind == "f":
            values = values[np.isfinite(values) if self._has_infinity else ~np.isnan(values)]
        for value in (values.min().item(), values.max().item()) if values.size else ():
            if not self.low <= value <= self.high:
                raise ValueError(
                    f"field '{self.name}' holds {_name(self.dtype)}: {value} is out of its range"
                )

    def _cast_array(self, array: NDArray[Any]) -> NDArray[Any]:
        if array.dtype == self.carrier or not array.size:
            return np.asarray(array, self.carrier, order="C")
        self._check_kind(_KINDS[array.dtype.kind], array.dtype)
        if self._kind <= _INTEGER and not np.can_cast(array.dtype, self.carrier):
            self._check_range(array)
        try:
            with np.errstate(over="raise"):
                return array.astype(self.carrier, order="C")
        except FloatingPointError:
            self._check_range(array)
            raise

    def _cast_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        kind = _kind(tensor.dtype)
        self._check_kind(
            _COMPLEX + 1 if _is_packed(tensor.dtype) or _is_packed(self.dtype) else kind, _name(tensor.dtype)
        )
        low, high = _range(tensor.dtype)
        if low < self.low or high > self.high or not self._has_infinity:
            wide = torch.complex128 if kind == _COMPLEX else torch.float64
            self._check_range((tensor if tensor.dtype in _TO_NUMPY else tensor.to(wide)).numpy(force=True))
        return tensor.to(self.dtype)

    def __repr__(self) -> str:
        suffix = " ragged" if self.ragged and not self.text_type else ""
        return f"{self.name}: {self.dtype_name}{list(self.shape)}{suffix}"
