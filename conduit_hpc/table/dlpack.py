"""Reads a torch tensor in a kernel, through DLPack's C exchange interface."""

import ctypes

import numba
import torch

from conduit_hpc.memory import native
from conduit_hpc.memory.base import Int64s
from conduit_hpc.memory.native import inline, load

DATA, _DEVICE, _FORM, SHAPE, _STRIDES, _OFFSET, WORDS = range(7)  # of a DLTensor
CPU, _CUDA, _ROCM = 1, 2, 10
_DESCRIBE = 5  # the interface's word for dltensor_from_py_object_no_sync
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}

_call_object = native.c_function("PyObject_CallFunctionObjArgs", 3, numba.int64)
_release = native.c_function("Py_DecRef", 1)
_clear_error = native.c_function("PyErr_Clear", 0)


def describer() -> int:
    """The address of torch's function, or 0 for a torch that is too old to have it."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    if (capsule := getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)) is None:
        return 0
    address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    is_known = ctypes.c_uint32.from_address(address).value == 1  # its major version
    return ctypes.c_int64.from_address(address + 8 * _DESCRIBE).value * is_known


def form_of(dtype: torch.dtype) -> int:
    """Its DLDataType. A complex tensor may be a conjugate view, which DLPack hides, so it has none."""
    kind = str(dtype).removeprefix("torch.").rstrip("0123456789")
    return _CODES[kind] | 8 * dtype.itemsize << 8 | 1 << 16 if kind in _CODES else -1


def device_of(device: torch.device) -> int:
    """Its DLDevice."""
    return CPU if device.type == "cpu" else (_ROCM if torch.version.hip else _CUDA) | device.index << 32


@inline
def is_plain(
    tensor: int, device: int, form: int, axes: int, describe: int, is_neg: int, false: int, found: Int64s
) -> bool:
    """Whether it is contiguous, on this device, and has this form and so many axes. It fills in `found`."""
    if native.call(describe, tensor, found.ctypes.data):
        _clear_error()
        return False
    if found[_DEVICE] != device or found[_FORM] != form << 32 | axes or not found[DATA]:
        return False
    stride = 1
    for axis in range(axes - 1, -1, -1):
        length = load(found[SHAPE] + 8 * axis)
        if length != 1 and load(found[_STRIDES] + 8 * axis) != stride:
            return False
        stride *= length
    found[DATA] += found[_OFFSET]
    answer = _call_object(is_neg, tensor, 0)  # A negated view holds the opposite of its values.
    if not answer:
        _clear_error()
    _release(answer)
    return answer == false
