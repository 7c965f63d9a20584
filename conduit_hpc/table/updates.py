"""A priority update, checked and copied into a matrix: a line of ids, and a line of float64 bits."""

from functools import partial
from typing import Any

import numba
import numpy as np

from conduit_hpc.memory import native
from conduit_hpc.memory.base import Int64s
from conduit_hpc.memory.native import kernel
from conduit_hpc.table import priorities as row_priorities
from conduit_hpc.table.checks import vector
from conduit_hpc.table.ids import check_ids, first_foreign
from conduit_hpc.table.recognizer import Recognizer, column, unfold
from conduit_hpc.table.schema import Schema

_FORMS = {
    "ids": {"dtype": "int64"},
    "narrow": {"dtype": "float32"},
    "column": {"dtype": "float32", "shape": [1]},
    "wide": {"dtype": "float64"},
}
_IDS, _NARROW, _COLUMN, _WIDE = range(1, 5)  # their nodes
_RECOGNIZER = Recognizer(Schema.declared(_FORMS), np.empty((0, 0), np.int64))


@kernel("int64[:, ::1](int64, int64, int64, float64, int64, int64)")
def _recognize(address: int, ids: int, priorities: int, highest: float, tag: int, issued: int) -> Int64s:
    """The short way, for the usual forms. Whatever it does not recognize or would refuse has no columns."""
    shared, nodes = unfold(address)
    plan = shared.copy()  # Reading a tensor writes to it, and may let another thread in.
    count, source = column(plan, nodes[_IDS], ids, True)
    for form in (_NARROW, _COLUMN, _WIDE):
        rows, values = column(plan, nodes[form], priorities, True)
        if rows == count > 0:
            update = np.empty((2, count), np.int64)
            native.copy(update.ctypes.data, source, 8 * count)
            given = update[1].view(np.float64)
            if form == _WIDE:
                native.copy(given.ctypes.data, values, 8 * count)
            else:
                narrow = numba.carray(native.pointer(values), count, np.float32)
                for i in range(count):
                    given[i] = narrow[i]
            if (
                row_priorities.first_invalid(given, highest) < 0
                and first_foreign(update[0], tag, issued, False) < 0
            ):
                return update
    return np.empty((2, 0), np.int64)


_recognized = partial(native.direct(_recognize), _RECOGNIZER.address)


def checked(ids: Any, priorities: Any, highest: float, tag: int, issued: int) -> Int64s:
    """`ids` must be among the first `issued` of the table with this `tag`."""
    if (update := _recognized(id(ids), id(priorities), highest, tag, issued)).size:
        return update
    ids, values = vector("ids", ids, np.int64), row_priorities.checked(priorities, highest)
    row_priorities.check_count(values, len(ids))
    check_ids(ids, tag, issued)
    return np.array([ids, values.view(np.int64)])
