"""The short way in: one kernel call packs rows that need no conversion and no complaint.

It reads dicts, arrays, tensors and scalars through the C interfaces of Python, NumPy and DLPack, several
times faster than Python can check them. It never raises: whatever it does not recognize, it leaves
untouched for `Schema`, which converts or refuses it.
"""

import sys
from functools import partial
from typing import Any

import numba
import numpy as np
import torch

from conduit_hpc.memory import HOST, host_gather, native
from conduit_hpc.memory.base import COPY_WORDS, SOURCE, TARGET, TARGET_STRIDE, Int64s
from conduit_hpc.memory.native import inline, kernel, load
from conduit_hpc.table import dlpack
from conduit_hpc.table.schema import Schema

ONE_ROW, ANY_ROWS = -1, 0  # in place of the number of rows expected
CHECK_ONLY = -1  # in place of the number of free rows
MAX_BYTES = 16 << 20  # The kernel holds the GIL, for about 2 ms at most. The long way lets go of it.

# Offsets in any object, then in an array and in its dtype: NumPy's ABI.
_BODY = object.__basicsize__
_TYPE = _BODY - 8
_DATA, _NDIM, _SHAPE, _DTYPE, _FLAGS = (_BODY + offset for offset in (0, 8, 16, 40, 48))
_SCALAR_TYPE, _BYTE_ORDER, _BIG_ENDIAN = _BODY, _BODY + 10, ord(">")

# A plan is a header, then a node for each dict and field of the row, parents first, then the shapes.
# Addresses go in the header, since compiled code is cached across processes.
_KNOWN = (dict, np.ndarray, float, np.float64, int, np.int64, True, False, np.True_, np.False_)
_DICT, _ARRAY, _FLOAT, _NUMPY_FLOAT, _INT, _NUMPY_INT, _TRUE, _FALSE, _NUMPY_TRUE, _NUMPY_FALSE = range(10)
_TENSOR, _IS_NEG, _DESCRIBE, _DEVICE, _NODES, _COPIES, _FIELDS, _MAX_ROWS, _FOUND = range(10, 19)
_HEADER = _FOUND + dlpack.WORDS
_KEY, _PARENT, _CHILDREN, _FIELD, _OWN_TYPE, _TENSOR_FORM, _AXES, _LENGTHS = range(8)
_FORM, _LOW, _HIGH, _OBJECT, _CELL, _SPAN, _MOST, _ELEMENT_SIZE, _NODE = range(8, 17)
_OTHER, _INTEGER, _FLOAT32, _FLOAT64 = range(4)
_FORMS = {torch.float32: _FLOAT32, torch.float64: _FLOAT64}
_FLOAT32_MAX = float(np.finfo(np.float32).max)

_DESCRIBER, _IS_NEGATED = dlpack.describer(), torch.Tensor.is_neg

_dict_size = native.c_function("PyDict_Size", 1, numba.int64)
_dict_item = native.c_function("PyDict_GetItem", 2, numba.int64)
_as_int64 = native.c_function("PyLong_AsLongLongAndOverflow", 2, numba.int64)


@inline
def _rows_in(node: Int64s, shape: int, batched: bool) -> int:
    rows = load(shape) if batched else 1
    for axis in range(node[_AXES]):
        if load(shape + 8 * (axis + batched)) != load(node[_LENGTHS] + 8 * axis):
            rows = -1
    return rows


@inline
def _array_rows(node: Int64s, array: int, batched: bool) -> int:
    """The number of rows in a contiguous array of the field's dtype and shape, or else -1."""
    dtype, shape = load(array + _DTYPE), load(array + _SHAPE)
    if (
        load(dtype + _SCALAR_TYPE) != node[_OWN_TYPE]
        or load(dtype + _BYTE_ORDER) & 0xFF == _BIG_ENDIAN
        or not load(array + _FLAGS) & 1
        or np.int32(load(array + _NDIM)) != node[_AXES] + batched
    ):
        return -1
    return _rows_in(node, shape, batched)


@kernel("int64(int64[::1], int64[::1], int64, boolean)")
def _tensor_rows(plan: Int64s, node: Int64s, tensor: int, batched: bool) -> int:
    axes, found = node[_AXES] + batched, plan[_FOUND:]
    if not dlpack.is_plain(
        tensor, plan[_DEVICE], node[_TENSOR_FORM], axes, plan[_DESCRIBE], plan[_IS_NEG], plan[_FALSE], found
    ):
        return -1
    return _rows_in(node, found[dlpack.SHAPE], batched)


@inline
def column(plan: Int64s, node: Int64s, value: int, batched: bool) -> tuple[int, int]:
    """The rows and the address of an array or tensor that the node's field holds as it is. Else -1 rows."""
    if load(value + _TYPE) == plan[_ARRAY]:
        return _array_rows(node, value, batched), load(value + _DATA)
    rows = _tensor_rows(plan, node, value, batched) if load(value + _TYPE) == plan[_TENSOR] else -1
    return rows, plan[_FOUND + dlpack.DATA]


@inline
def unfold(address: int) -> tuple[Int64s, Int64s]:
    """A plan's header and its nodes."""
    plan = numba.carray(native.pointer(address), _HEADER, np.int64)
    return plan, numba.carray(native.pointer(address + 8 * _HEADER), (plan[_NODES], _NODE), np.int64)


@kernel("boolean(int64[::1], int64[::1], int64)")
def _convert_scalar(plan: Int64s, node: Int64s, value: int) -> bool:
    """Puts a bool, int or float in the node's cell, in the field's dtype, if that holds it."""
    kind, form, cell = load(value + _TYPE), node[_FORM], node.ctypes.data + 8 * _CELL
    if kind == plan[_FLOAT] or kind == plan[_NUMPY_FLOAT]:
        number = numba.carray(native.pointer(value + _BODY), 1, np.float64)[0]
        if form < _FLOAT32 or not abs(number) <= _FLOAT32_MAX:
            return False
    else:
        node[_CELL] = 0
        if kind == plan[_INT]:
            whole = _as_int64(value, cell)  # which marks the cell on overflow
        elif kind == plan[_NUMPY_INT]:
            whole = load(value + _BODY)
        elif value == plan[_TRUE] or value == plan[_NUMPY_TRUE]:
            whole = 1
        elif value == plan[_FALSE] or value == plan[_NUMPY_FALSE]:
            whole = 0
        else:
            return False
        if form == _OTHER or load(cell) or not node[_LOW] <= whole <= node[_HIGH]:
            return False
        node[_CELL], number = whole, float(whole)  # A narrower integer is the low bytes.
    if form == _FLOAT32:
        numba.carray(native.pointer(cell), 1, np.float32)[0] = number
    elif form == _FLOAT64:
        numba.carray(native.pointer(cell), 1, np.float64)[0] = number
    return True


@kernel("int64(int64, int64, int64, int64, int64, int64, int64)")
def _pack(address: int, row: int, expected: int, slot: int, room: int, threads: int, pool: int) -> int:
    plan, nodes = unfold(address)
    copies = numba.carray(native.pointer(plan[_COPIES]), (plan[_FIELDS], COPY_WORDS), np.int64)
    batched, count, on_gpu = expected != ONE_ROW, abs(expected), plan[_DEVICE] != dlpack.CPU
    for index in range(len(nodes)):
        node = nodes[index]
        node[_OBJECT] = value = _dict_item(nodes[node[_PARENT], _OBJECT], node[_KEY]) if index else row
        if not value:
            return 0
        kind = load(value + _TYPE)
        if node[_CHILDREN]:
            if kind != plan[_DICT] or _dict_size(value) != node[_CHILDREN]:
                return 0
        elif on_gpu and (node[_SPAN] or kind != plan[_TENSOR]):
            return 0
        elif node[_SPAN]:
            elements, data = column(plan, node, value, True)
            if batched or not 0 < elements <= node[_MOST]:
                return 0
            span = numba.carray(native.pointer(node[_SPAN]), 2, np.int64)
            span[0], span[1] = data, elements * node[_ELEMENT_SIZE]
        elif kind == plan[_ARRAY] or kind == plan[_TENSOR]:
            rows, data = column(plan, node, value, batched)
            if rows <= 0 or (count and rows != count):
                return 0
            count, copies[node[_FIELD], SOURCE] = rows, data
        elif batched or node[_AXES]:
            return 0
        elif kind == node[_OWN_TYPE]:
            copies[node[_FIELD], SOURCE] = value + _BODY
        elif _convert_scalar(plan, node, value):
            copies[node[_FIELD], SOURCE] = node.ctypes.data + 8 * _CELL
        else:
            return 0
    if on_gpu:
        return count if count <= room else 0
    if count > plan[_MAX_ROWS]:
        return 0
    if count > room:
        return count if room == CHECK_ONLY else 0
    host_gather.gather_kernel(copies, count, plan[:0], slot, threads, pool)
    if not batched:  # The next record arrives in the cache while Python gets round to writing it.
        following = copies[0, TARGET] + (slot + 1) * copies[0, TARGET_STRIDE]
        for offset in range(0, min(copies[0, TARGET_STRIDE], 4096), host_gather.LINE):
            native.prefetch(following + offset)
    return count


class Recognizer:
    """Packs rows with these `copies`, whose sources it fills in. One thread at a time may use it.

    Rows with ragged fields it takes one at a time, and leaves their addresses and sizes in `spans`.
    For a GPU, it takes only that device's tensors, and leaves the gather to its caller.
    """

    def __init__(self, schema: Schema, copies: Int64s, device: torch.device = HOST.device) -> None:
        nodes: dict[tuple[str, ...], list[int]] = {(): [0] * _NODE}
        self._kept: list[Any] = [copies]  # all that the plan points to
        places: dict[tuple[str, ...], int] = {(): 0}
        self.spans = np.zeros((len(schema.ragged), 2), np.int64)
        spans = dict(zip(schema.ragged, self.spans, strict=True))
        for index, field in enumerate(schema.fields):
            for path in (field.path[: depth + 1] for depth in range(len(field.path))):
                if path not in nodes:
                    key = sys.intern(str(path[-1]))
                    self._kept.append(key)
                    places[path], nodes[path] = len(nodes), [0] * _NODE
                    nodes[path][_KEY], nodes[path][_PARENT] = id(key), places[path[:-1]]
                    nodes[path[:-1]][_CHILDREN] += 1
            node, lengths = nodes[field.path], np.array(field.shape[field.ragged :], np.int64)
            if field.ragged:
                node[_SPAN] = spans[index].ctypes.data
                node[_MOST] = 0 if field.text_type else field.shape[0]  # No array is valid as text.
                node[_ELEMENT_SIZE] = schema.ragged[index].size
            self._kept.append(lengths)
            node[_FIELD], node[_AXES], node[_LENGTHS] = index, len(lengths), lengths.ctypes.data
            node[_TENSOR_FORM] = dlpack.form_of(field.dtype)
            if field.in_numpy and sys.byteorder == "little":
                node[_OWN_TYPE] = id(field.carrier.type)
                node[_FORM] = _INTEGER if field.carrier.kind in "biu" else _FORMS.get(field.dtype, _OTHER)
                exact = 2**63 - 1 if node[_FORM] == _INTEGER else 2**53
                node[_LOW], node[_HIGH] = int(max(field.low, -exact)), int(min(field.high, exact))
        header = [
            *map(id, _KNOWN),
            *(id(torch.Tensor) if _DESCRIBER else 0, id(_IS_NEGATED), _DESCRIBER),
            dlpack.device_of(device),
            len(nodes),
            copies.ctypes.data,
            len(copies),
            MAX_BYTES // schema.record_size,
            *[0] * dlpack.WORDS,
        ]
        self._plan = np.array([*header, *(word for node in nodes.values() for word in node)], np.int64)
        self.address = self._plan.ctypes.data
        self._pack = partial(native.direct(_pack), self.address)

    def find_ragged_values(self, row: object, expected: int) -> Int64s | None:
        """The (address, size) of each ragged value, if `pack` would take the row. It writes nothing."""
        return self.spans if self._pack(id(row), expected, 0, CHECK_ONLY, 1, host_gather.pool) else None

    def pack(self, rows: object, expected: int, slot: int, room: int) -> int:
        """Writes at most `room` rows from `slot` on, and returns how many: all of them, or 0."""
        threads = 1 if expected == ONE_ROW else torch.get_num_threads()
        return self._pack(id(rows), expected, slot, room, threads, host_gather.pool)
