"""What distinguishes one run from another: its seed and its `params`, in a canonical form."""

import hashlib
import json
import os
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from conduit_hpc.planning.job import Job

MAX_DEPTH = 100
MAX_DECIMAL_BITS = 2048  # Python limits the digits of an integer in decimal form.
PICKLE_PROTOCOL = 4  # Fixed, since the result of `__reduce_ex__` depends on it. Nothing is pickled.
_VERSION_1_TABLE_KEYS = {
    *("capacity", "batch_size", "fields", "env", "sampler", "limiter", "view"),
    *("max_staleness", "transform", "load", "split", "device"),
}


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _get_qualified_name(value: Any) -> str:
    return f"{value.__module__}:{value.__qualname__}"


def _get_function_state(function: types.FunctionType) -> list[Any]:
    """Closures of one factory share a name, and so do lambdas, which only their code distinguishes."""
    captured_values = []
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # An empty cell has no `cell_contents`.
            captured_values.append(cell.cell_contents)
    code = function.__code__ if function.__name__ == "<lambda>" else None
    return [captured_values, function.__defaults__, function.__kwdefaults__, code]


def _get_object_state(value: Any) -> Any:
    """Return what pickle would store. The default `repr` has a memory address, and other ones omit state."""
    try:
        reduction = value.__reduce_ex__(PICKLE_PROTOCOL)
    except Exception:  # An object that pickle rejects is identified by its type alone.
        return None
    if isinstance(reduction, str):
        return reduction
    return [list(part) if isinstance(part, Iterator) else part for part in reduction[1:]]


def _get_tensor_content(tensor: torch.Tensor) -> Any:
    if torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_meta:
        return [str(tensor.dtype), tuple(tensor.shape)]
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat_copy = torch.empty(values.numel(), dtype=values.dtype, device="cpu").copy_(values.flatten())
    return [
        str(tensor.dtype),
        tuple(tensor.shape),
        _hash_bytes(flat_copy.view(torch.uint8).numpy().tobytes()),
    ]


def canonicalize_value(value: Any, visited: dict[tuple[int, int], tuple[Any, str]], depth: int = 0) -> Any:
    """Return JSON data that depends on neither memory addresses nor the order of sets and mappings.

    Cycles are unrolled to MAX_DEPTH. `visited` has each value and its digest by id and depth, since an object
    graph may have exponentially many paths. It keeps the values alive, so that their ids stay unique.
    """
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, np.number | np.bool_) and not isinstance(value.item(), np.generic):
        value = value.item()
    if isinstance(value, int) and value.bit_length() > MAX_DECIMAL_BITS:
        return {"int": hex(value)}
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    if value is None or isinstance(value, int | str):
        return value
    if depth > MAX_DEPTH:
        return {"truncated": None}
    if (key := (id(value), depth)) not in visited:
        description = _describe_value(value, lambda member: canonicalize_value(member, visited, depth + 1))
        visited[key] = value, _hash_bytes(json.dumps(description).encode())
    return {"digest": visited[key][1]}


def _describe_value(value: Any, convert: Callable[[Any], Any]) -> Any:
    match value:
        case list() | tuple():
            return [convert(member) for member in value]
        case torch.nn.Module():  # Hooks are keyed by a counter of the process, so only their order counts.
            state = {
                name: list(member.values()) if "_hooks" in name and isinstance(member, dict) else member
                for name, member in vars(value).items()
                if not isinstance(member, torch.utils.hooks.RemovableHandle)
            }
            return {"object": _get_qualified_name(type(value)), "state": convert(state)}
        case Mapping():
            return {"mapping": sorted(map(convert, value.items()), key=json.dumps)}
        case set() | frozenset():
            return {"set": sorted(map(convert, value), key=json.dumps)}
        case bytes() | bytearray():
            return {"bytes": _hash_bytes(bytes(value))}
        case np.ndarray():
            content = value.tolist() if value.dtype.hasobject else _hash_bytes(value.tobytes())
            return {"array": convert([str(value.dtype), value.shape, content])}
        case torch.Tensor():
            return {"tensor": convert(_get_tensor_content(value))}
        case type():
            return {"class": _get_qualified_name(value)}
        case types.ModuleType():
            return {"module": value.__name__}
        case types.FunctionType():
            return {"function": _get_qualified_name(value), "state": convert(_get_function_state(value))}
        case types.CodeType():
            return {"code": convert([value.co_code, value.co_consts, value.co_names])}
    return {"object": _get_qualified_name(type(value)), "state": convert(_get_object_state(value))}


def compute_param_digests(params: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Return a digest by dotted key. A checkpoint stores no values, which may be large or confidential."""
    digests: dict[str, str] = {}
    for name, value in params.items():
        key = prefix + (repr(name) if "." in name else name)
        is_section = isinstance(value, Mapping) and value and all(isinstance(child, str) for child in value)
        if is_section and key.count(".") < MAX_DEPTH:
            digests |= compute_param_digests(value, f"{key}.")
        else:
            digests[key] = _hash_bytes(json.dumps(canonicalize_value(value, {})).encode())
    return digests


def compute_version_1_digest(job: Job) -> int:
    """Return the `settings` entry that this job has in a manifest of format version 1."""
    settings = job.model_dump(
        include={"seed": True, "params": True, "tables": dict.fromkeys(job.tables, _VERSION_1_TABLE_KEYS)}
    )
    return zlib.crc32(repr(settings).encode())
