"""Which rows of a ring count, and which can be drawn. Only tables with a view or a staleness bound ask."""

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.base import Int64s
from conduit_hpc.memory.native import inline, kernel
from conduit_hpc.table.draws import SLOT, below

States = NDArray[np.uint8]

COUNTED, DRAWABLE, STALE = 1, 2, 4  # a slot's state
SIZE, DRAWABLES, DROPPED, WRITE_COUNT = range(4)  # the counts
_BLOCK = 1024  # slots that share a lower bound on their versions
_NEVER = 2**63 - 1
_SPARSE = 32  # Trying a slot at random takes as long as looking through this many.


@inline
def set_state(states: States, counts: Int64s, slot: int, state: int) -> None:
    old, states[slot] = states[slot], state
    counts[SIZE] += (state & COUNTED) - (old & COUNTED)
    counts[DRAWABLES] += (state & DRAWABLE) // DRAWABLE - (old & DRAWABLE) // DRAWABLE


@kernel("void(uint8[::1], int64[::1], int64, int64, int64)")
def fill_states(states: States, counts: Int64s, slot: int, count: int, state: int) -> None:
    run, counted, drawable = states[slot : slot + count], 0, 0
    for i in range(count):
        counted += run[i] & COUNTED
        drawable += run[i] & DRAWABLE
        run[i] = state
    counts[SIZE] += count * (state & COUNTED) - counted
    counts[DRAWABLES] += (count * (state & DRAWABLE) - drawable) // DRAWABLE


@inline
def _drop(states: States, counts: Int64s, slot: int) -> None:
    counts[DROPPED] += states[slot] & COUNTED
    set_state(states, counts, slot, STALE)


@kernel("void(uint8[::1], int64[::1], int64[::1], int64[::1], int64, int64, int64)")
def drop_stale_rows(
    states: States, counts: Int64s, bounds: Int64s, versions: Int64s, first: int, count: int, floor: int
) -> None:
    for slot in range(first, first + count):
        version = versions[slot] if versions.size else 0
        if version < floor:
            _drop(states, counts, slot)
        else:
            bounds[slot // _BLOCK] = min(bounds[slot // _BLOCK], version)


@kernel("int64[::1](uint8[::1], int64[::1], int64[::1], int64[::1], int64, int64)")
def expire(states: States, counts: Int64s, bounds: Int64s, versions: Int64s, held: int, floor: int) -> Int64s:
    blocks = np.flatnonzero(bounds < floor)
    dropped, count = np.empty(len(blocks) * _BLOCK, np.int64), 0
    for index in range(len(blocks)):
        block = int(blocks[index])
        bounds[block] = _NEVER
        for slot in range(block * _BLOCK, min((block + 1) * _BLOCK, held)):
            version = versions[slot] if versions.size else 0
            if version >= floor:
                bounds[block] = min(bounds[block], version)
            elif states[slot] != STALE:
                _drop(states, counts, slot)
                dropped[count], count = slot, count + 1
    return dropped[:count]


@kernel("int64(uint8[::1], int64[::1], int64[:, ::1], uint64[::1], int64, int64)")
def _pick(
    states: States, counts: Int64s, draw: Int64s, random: NDArray[np.uint64], oldest: int, inserted: int
) -> int:
    """Picks uniformly among the drawable slots. Returns the serial of the oldest row that is not stale."""
    capacity, slots = len(states), draw[SLOT]
    oldest = max(oldest, inserted - capacity)
    start = oldest % capacity
    while states[start] == STALE:
        oldest, start = oldest + 1, start + 1 if start + 1 < capacity else 0
    span = inserted - oldest
    if counts[DRAWABLES] < _SPARSE * len(slots) and counts[DRAWABLES] * _SPARSE < span:
        listed = np.flatnonzero(states[: min(inserted, capacity)] & DRAWABLE)
        for i in range(len(slots)):
            slots[i] = listed[below(random, len(listed))]
        return oldest
    picked = 0
    while picked < len(slots):  # in waves, so that the cache misses of a wave overlap
        first = picked
        for i in range(first, len(slots)):
            slot = start + below(random, span)
            slots[i] = slot if slot < capacity else slot - capacity
        for i in range(first, len(slots)):
            slots[picked] = slot = slots[i]
            picked += (states[slot] & DRAWABLE) // DRAWABLE
    return oldest


class Census:
    def __init__(self, capacity: int, judges: bool) -> None:
        """If it `judges`, rows older than version `floor` are stale."""
        self.states, self.counts = np.zeros(capacity, np.uint8), np.zeros(4, np.int64)
        self._bounds = np.full(-(-capacity // _BLOCK) * judges, _NEVER)
        self.floor = self._oldest = 0
        self.arrays = (self.states, self.counts, self._bounds)  # for the kernels in `commit`

    def clear_slots(self, slot: int, count: int) -> None:
        fill_states(self.states, self.counts, slot, count, 0)

    def recount(self, versions: Int64s, floor: int, dropped: int, inserted: int) -> None:
        """Follows the restoring of the states."""
        counted, drawable = (np.count_nonzero(self.states & state) for state in (COUNTED, DRAWABLE))
        self.counts[:] = (counted, drawable, dropped, inserted)
        self.floor = floor
        if len(self._bounds):
            used_slot_count = min(inserted, len(self.states))
            drop_stale_rows(self.states, self.counts, self._bounds, versions, 0, used_slot_count, floor)

    def pick(self, draw: Int64s, random: NDArray[np.uint64], removed_count: int, write_count: int) -> None:
        oldest = max(self._oldest, removed_count)
        self._oldest = _pick(self.states, self.counts, draw, random, oldest, write_count)
