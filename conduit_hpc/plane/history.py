"""The last steps of a client's episodes, which follow it when its rows go to another shard."""

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.base import Int64s
from conduit_hpc.memory.native import inline, kernel
from conduit_hpc.table.links import survey
from conduit_hpc.table.rows import CONTEXT, FINAL, POSITION_SHIFT, STEP, UNLINKED, Rows, joined, stream_of

_stream_of = inline(stream_of)


@kernel("boolean[::1](int64[:, :], int64, int64)")
def _mark_context(labels: Int64s, streams: int, overlap: int) -> NDArray[np.bool_]:
    """Picks the last `overlap` steps of every episode that is under way, and flags them."""
    wanted, left = np.zeros(labels.shape[1], np.bool_), np.full(streams, overlap)
    for i in range(labels.shape[1] - 1, -1, -1):
        step = labels[STEP, i]
        stream = _stream_of(step)
        if left[stream] and not step & FINAL:
            wanted[i], left[stream] = True, min(left[stream] - 1, step >> POSITION_SHIFT)
            labels[STEP, i] = step & ~UNLINKED | CONTEXT | UNLINKED * (left[stream] == 0)
        else:
            left[stream] = 0
    return wanted


class History:
    def __init__(self, overlap: int) -> None:
        self._overlap = overlap
        self._parts: list[Rows] = []
        self._size = self._streams = 0
        self.taker = -1  # the shard that got the last rows

    @property
    def most(self) -> int:
        """The rows that a move may copy."""
        return self._streams * self._overlap

    def remember(self, rows: Rows) -> None:
        self._parts.append(joined([rows]))
        self._size, self._streams = self._size + rows.size, max(self._streams, survey(rows.labels)[0])
        if self._size > 3 * self.most:
            self.context()

    def clear(self) -> None:
        self._parts = []
        self._size = 0

    def context(self) -> list[Rows]:
        if self._parts:
            rows = joined(self._parts)
            rows = rows.select(_mark_context(rows.labels, self._streams, self._overlap))
            self._parts, self._size = [rows] if rows.size else [], rows.size
        return list(self._parts)
