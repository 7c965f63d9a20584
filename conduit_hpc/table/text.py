"""Text fields. A `str` or `bytes` value is stored as a ragged row of bytes, and delivered in a list."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.table.conversion import check_elements

TextType = type[str] | type[bytes]

DEFAULT_MAX_BYTES = 4096
_TYPES_BY_NAME: dict[str, TextType] = {"str": str, "bytes": bytes}
_TYPES_BY_NUMPY_KIND: dict[str, TextType] = {"U": str, "T": str, "S": bytes}


def parse_text_type(dtype: Any) -> TextType | None:
    """The text type that a declared `dtype` names, or None if it names another type."""
    if isinstance(dtype, str):
        return _TYPES_BY_NAME.get(dtype.lower())
    if isinstance(dtype, np.dtype):
        return _TYPES_BY_NUMPY_KIND.get(dtype.kind)
    if isinstance(dtype, type):
        return next((base for base in _TYPES_BY_NAME.values() if issubclass(dtype, base)), None)
    return None


def infer_text_type(value: Any) -> TextType | None:
    """The text type of `value` or of its first element, or None if that is not text."""
    if isinstance(value, list | tuple):
        return infer_text_type(value[0]) if value else None
    if isinstance(value, str | bytes):
        return parse_text_type(type(value))
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    if kind == "O":  # NumPy's objects, and pandas' objects and strings
        return infer_text_type(np.asarray(value).ravel()[:1].tolist())
    return _TYPES_BY_NUMPY_KIND.get(kind) if isinstance(kind, str) else None


def encode_rows(
    name: str, text_type: TextType, max_bytes: int | None, value: Any, batched: bool
) -> tuple[NDArray[np.uint8], list[int]]:
    """The concatenated bytes of the rows of field `name`, and the size of each row."""
    check_elements(f"field '{name}'", value)
    if hasattr(value, "__array__") and not isinstance(value, str | bytes | torch.Tensor):
        value = np.asarray(value).tolist()
    if not batched:
        value = [value]
    elif not isinstance(value, list | tuple):
        raise TypeError(
            f"field '{name}' takes a list with one {text_type.__name__} for each row, "
            f"not {type(value).__name__}"
        )
    encoded = [_encode_value(name, text_type, item) for item in value]
    sizes = list(map(len, encoded))
    if max_bytes is not None and (size := max(sizes, default=0)) > max_bytes:
        raise ValueError(
            f"field '{name}' holds at most {max_bytes:,} bytes, not {size:,}: declare a higher limit, "
            f"as in {{dtype: {text_type.__name__}, shape: [{size}]}}"
        )
    return np.frombuffer(bytearray().join(encoded), np.uint8), sizes


def decode_rows(text_type: TextType, values: NDArray[np.uint8], sizes: NDArray[np.int64]) -> Any:
    """Splits concatenated bytes into text, in lists that are nested like the axes of `sizes`."""
    content, ends = values.tobytes(), sizes.cumsum().tolist()
    rows: list[Any] = [content[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    if text_type is str:
        rows = [row.decode() for row in rows]
    return rows if sizes.ndim == 1 else np.array(rows, object).reshape(sizes.shape).tolist()


def _encode_value(name: str, text_type: TextType, value: Any) -> bytes:
    if isinstance(value, np.ndarray) and not value.ndim:
        check_elements(f"field '{name}'", value)
        value = value.tolist()
    if text_type is bytes and isinstance(value, bytes | bytearray | memoryview):
        return memoryview(value).tobytes()
    if text_type is bytes or not isinstance(value, str):
        raise TypeError(
            f"field '{name}' holds one {text_type.__name__} in each row, "
            f"not {type(value).__name__}: {value!r:.60}"
        )
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"field '{name}' has the lone surrogate {value[error.start]!r} at index {error.start}, "
            "which UTF-8 cannot encode"
        ) from None
