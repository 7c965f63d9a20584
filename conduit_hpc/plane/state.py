"""Encodes nested state, for pushes and for checkpoints, as named tensors. Nothing is pickled.

The tensor `outline` is JSON. None, booleans, numbers, strings and lists stand for themselves, and any other
value is an object with one key, which names its kind. Tensors, arrays and bytes refer to a tensor by name.
"""

import hashlib
import json
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import torch

OUTLINE = "outline"
MAX_DEPTH = 100
_COLLECTION_TYPES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}

ModuleConverter = Callable[[torch.nn.Module], Mapping[str, Any]]


def is_tensordict(value: object) -> bool:
    """A process that has not imported the optional package has no TensorDict."""
    return isinstance(value, getattr(sys.modules.get("tensordict"), "TensorDictBase", ()))


def get_entries(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """A TensorDict iterates over its batch dimension, and its `items` wraps strings in objects."""
    return {key: mapping[key] for key in list(mapping.keys())} if is_tensordict(mapping) else mapping


def is_numeric_array(value: object) -> bool:
    """Return whether `value` is a NumPy array or scalar with a dtype that torch has."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.char in "?bBhHiIlLqQefdFD"


def convert_array(array: Any) -> torch.Tensor:
    """Return a tensor with the values of a numeric array, which shares its memory if torch allows that."""
    native_dtype = np.dtype(array.dtype.newbyteorder("=").name)
    return torch.from_numpy(np.require(array, native_dtype, ["C", "A", "W", "E"]).view(native_dtype))


def _convert_bytes(data: bytes | bytearray) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


class _Encoder:
    def __init__(self, convert_module: ModuleConverter | None) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._convert_module = convert_module
        self._names: dict[Hashable, str] = {}  # by memory layout, so that tied tensors are stored once

    def encode_value(self, value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > MAX_DEPTH:
            raise ValueError(
                f"{_format_path(path):.60}... is nested more than {MAX_DEPTH} deep, or contains itself"
            )
        if isinstance(value, torch.Tensor):
            return {"tensor": self._add_tensor(value, path)}
        if isinstance(value, np.ndarray | np.generic):
            return self._encode_array(value, path)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Mapping):
            return self._encode_mapping(value, path)
        if isinstance(value, torch.nn.Module) and self._convert_module:
            return self._encode_mapping(self._convert_module(value), path)
        if isinstance(value, torch.Size):
            return {"size": list(value)}
        if isinstance(value, list | tuple | set | frozenset | deque):
            return self._encode_collection(value, path)
        if isinstance(value, bytes | bytearray):
            kind = "bytes" if isinstance(value, bytes) else "bytearray"
            return {kind: self._add_tensor(_convert_bytes(value), path)}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if hasattr(value, "__array_namespace__"):  # such as a JAX array
            return self._encode_array(np.asarray(value), path)
        raise _make_type_error(path, type(value).__name__)

    def _encode_mapping(self, mapping: Any, path: tuple[Any, ...]) -> Any:
        items = [
            [self.encode_value(key, path), self.encode_value(value, (*path, key))]
            for key, value in get_entries(mapping).items()
        ]
        if is_tensordict(mapping):
            return {"tensordict": [items, list(mapping.batch_size), list(mapping.names)]}
        if not isinstance(mapping, OrderedDict):
            return {"dict": items}
        if (metadata := getattr(mapping, "_metadata", None)) is None:
            return {"ordered_dict": items}
        return {"state_dict": [items, self.encode_value(metadata, (*path, "_metadata"))]}

    def _encode_collection(self, collection: Any, path: tuple[Any, ...]) -> Any:
        items = [self.encode_value(item, (*path, index)) for index, item in enumerate(collection)]
        if isinstance(collection, deque):
            return {"deque": [items, collection.maxlen]}
        for kind, collection_type in _COLLECTION_TYPES.items():
            if isinstance(collection, collection_type):
                return {kind: items}
        return items

    def _encode_array(self, array: Any, path: tuple[Any, ...]) -> Any:
        kind = "array" if isinstance(array, np.ndarray) else "scalar"
        if isinstance(array, np.ma.MaskedArray) or array.dtype.kind not in "biufcSUmM":
            raise _make_type_error(path, f"{type(array).__name__} of dtype {array.dtype}")
        if is_numeric_array(array):
            return {kind: self._add_tensor(convert_array(array), path)}
        array = np.asarray(array)
        name = self._add_tensor(_convert_bytes(array.tobytes()), path)
        return {f"raw_{kind}": [name, array.dtype.str, list(array.shape)]}

    def _add_tensor(self, tensor: torch.Tensor, path: tuple[Any, ...]) -> str:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError(f"{_format_path(path)} is uninitialized: call the lazy module once first")
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise _make_type_error(path, "a sparse, quantized or nested tensor")
        if tensor.is_meta:  # the type of torch's own error for such a copy
            raise NotImplementedError(f"{_format_path(path)} is on the meta device, and has no values")
        layout: Hashable = len(self.tensors)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_conj() or tensor.is_neg()):
            layout = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if layout not in self._names:
            self._names[layout] = f"{len(self.tensors)} {_format_path(path)}"
            self.tensors[self._names[layout]] = tensor
        return self._names[layout]


def _format_path(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _make_type_error(path: tuple[Any, ...], description: str) -> TypeError:
    return TypeError(
        f"{_format_path(path)} is {description}, but {path[-1]!r} must be a dense tensor, an array, "
        "a number, a string, or a container of those. For a module or an optimizer, pass its state_dict()"
    )


def encode_state(
    state: Any, root_name: str, convert_module: ModuleConverter | None = None
) -> dict[str, torch.Tensor]:
    """Return tensors that may share memory with `state`. Modules are rejected without `convert_module`."""
    encoder = _Encoder(convert_module)
    outline = json.dumps(encoder.encode_value(state, (root_name,)))
    return encoder.tensors | {OUTLINE: _convert_bytes(outline.encode())}


def compute_layout_digest(tensors: Mapping[str, torch.Tensor]) -> bytes:
    """Hash the keys, types, dtypes and shapes of an encoded state, but not its values."""

    def describe_value(outline: Any) -> Any:
        if isinstance(outline, list):
            return [describe_value(item) for item in outline]
        if not isinstance(outline, dict):  # An integer beyond int64 converts to another dtype.
            return type(outline).__name__, isinstance(outline, int) and outline.bit_length() > 63
        ((kind, content),) = outline.items()
        if kind in ("tensor", "array", "scalar"):
            return kind, str(tensors[content].dtype), tuple(tensors[content].shape)
        if kind in ("dict", "ordered_dict", "state_dict", "tensordict"):
            items = content[0] if kind in ("state_dict", "tensordict") else content
            return kind, [(key, describe_value(value)) for key, value in items]
        return kind, describe_value(content)

    description = describe_value(json.loads(tensors[OUTLINE].numpy().tobytes()))
    return hashlib.sha256(repr(description).encode()).digest()


class _Decoder:
    def __init__(self, get_tensor: Callable[[str], torch.Tensor]) -> None:
        self._get_tensor = get_tensor

    def decode_value(self, outline: Any) -> Any:
        if isinstance(outline, list):
            return [self.decode_value(item) for item in outline]
        if not isinstance(outline, dict):
            return outline
        ((kind, content),) = outline.items()
        match kind:
            case "tensor":
                return self._get_tensor(content)
            case "array":
                return self._get_tensor(content).numpy()
            case "scalar":
                return self._get_tensor(content).numpy()[()]
            case "raw_array" | "raw_scalar":
                name, dtype, shape = content
                if np.dtype(dtype).hasobject:
                    raise ValueError(f"the state has an array of Python objects, with dtype {dtype!r:.60}")
                array = np.ndarray(shape, dtype, self._get_tensor(name).numpy())
                return array.copy() if kind == "raw_array" else array[()]
            case "bytes":
                return self._get_tensor(content).numpy().tobytes()
            case "bytearray":
                return bytearray(self._get_tensor(content).numpy().data)
            case "dict":
                return dict(self.decode_value(content))
            case "ordered_dict":
                return OrderedDict(self.decode_value(content))
            case "state_dict":
                return make_state_dict(*self.decode_value(content))
            case "tensordict":
                return _make_tensordict(*self.decode_value(content))
            case "tuple" | "set" | "frozenset":
                return _COLLECTION_TYPES[kind](self.decode_value(content))
            case "deque":
                return deque(*self.decode_value(content))
            case "size":
                return torch.Size(content)
            case "complex":
                return complex(*content)
            case "device":
                return torch.device(content)
            case "dtype" if isinstance(dtype := vars(torch).get(content), torch.dtype):
                return dtype
        raise ValueError(f"the state has a value of the unknown kind {kind!r:.60}")


def make_state_dict(items: Any, metadata: Mapping[str, Any] | None) -> OrderedDict[str, Any]:
    state_dict: Any = OrderedDict(items)
    if metadata is not None:
        state_dict._metadata = metadata
    return state_dict


def _make_tensordict(items: list[Any], batch_size: list[int], names: list[str | None]) -> Any:
    """Without the optional package, the result is a dict, which still loads into a module."""
    try:
        from tensordict import TensorDict
    except ImportError:
        return dict(items)
    return TensorDict(dict(items), batch_size, names=names if any(names) else None)


def decode_state(tensors: Mapping[str, torch.Tensor], *, separate_tied: bool = True) -> Any:
    """Return state that shares memory with `tensors`. With `separate_tied`, no two of its values do."""
    used_names: set[str] = set()

    def get_tensor(name: str) -> torch.Tensor:
        if separate_tied and name in used_names:
            return tensors[name].clone()
        used_names.add(name)
        return tensors[name]

    with torch.inference_mode(False):
        return _Decoder(get_tensor).decode_value(json.loads(tensors[OUTLINE].numpy().tobytes()))
