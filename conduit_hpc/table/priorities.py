"""Prioritized sampling: an 8-way tree of masses, whose nodes each fill one cache line.

Parents are always recomputed from their children, so sums never drift. Walks go a level at a time for
the whole batch, which lets their cache misses overlap.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory import host, native
from conduit_hpc.memory.base import Floats, Int64s, aligned
from conduit_hpc.memory.native import inline, kernel
from conduit_hpc.table.census import DRAWABLE, States
from conduit_hpc.table.checks import vector
from conduit_hpc.table.draws import MASS, SLOT, uniforms
from conduit_hpc.table.ids import NUMBER_MASK
from conduit_hpc.table.rows import DEFAULT_PRIORITY
from conduit_hpc.table.rules import Prioritized

WAYS = 8
_TOTAL, _MIN_MASS, _MAX_PRIORITY = -3, -2, -1  # the last elements of `sums`
_0, _1, _2, _4 = map(np.uint64, (0, 1, 2, 4))  # Unsigned indices spare Numba its check for negative ones.
_INFINITY = np.float64(math.inf).view(np.uint64)


@kernel("int64(float64[::1], float64)")
def first_invalid(priorities: Floats, highest: float) -> int:
    for i in range(priorities.size):
        if not 0 <= priorities[i] <= highest:
            return i
    return -1


_first_invalid = native.direct(first_invalid)


def check_count(priorities: Floats, rows: int) -> None:
    if len(priorities) != rows:
        raise ValueError(f"got {len(priorities)} priorities for {rows} rows")


def checked(priorities: Any, highest: float) -> Floats:
    """A copy of the caller's priorities."""
    values = vector("priorities", priorities, np.float64)
    if (index := _first_invalid(values, highest)) >= 0:
        raise ValueError(f"a priority must be finite, from 0 to {highest:.3g}, not {values[index]}")
    return values


@kernel("float64(float64[::1], float64)")
def fill_defaults(priorities: Floats, highest: float) -> float:
    """Replaces each default by the highest priority before it, and returns the highest of all."""
    for i in range(priorities.size):
        if priorities[i] < 0:
            priorities[i] = highest if highest > 0 else 1.0
        highest = max(highest, priorities[i])
    return highest


@inline
def _sum(sums: Floats, first: np.uint64) -> float:
    return sums[first] + sums[first + _1]


@inline
def _least(bits: NDArray[np.uint64], first: np.uint64, less: np.uint64) -> np.uint64:
    least = bits[first] - less
    for child in range(1, WAYS):
        least = min(least, bits[first + np.uint64(child)] - less)
    return least


@kernel("void(float64[::1], uint64[::1], int64[::1], int64[::1])")
def _refresh(sums: Floats, least: NDArray[np.uint64], starts: Int64s, nodes: Int64s) -> None:
    """Recomputes the ancestors of the leaves `nodes`, which it uses up."""
    leaves, count = np.uint64(starts[1]), len(nodes)
    for level in range(1, len(starts)):
        below, here = np.uint64(starts[level - 1]), np.uint64(starts[level])
        parents = (starts[level] - starts[level - 1]) // WAYS
        if parents <= count:  # Near the root, it is quicker to do all nodes than to find the changed ones.
            count = parents
            for i in range(count):
                nodes[i] = i
        else:
            changed, count, previous = count, 0, -1
            for i in range(changed):
                nodes[count] = parent = nodes[i] >> 3
                count, previous = count + (parent != previous), parent
        bits, offset, less = (sums.view(np.uint64), _0, _1) if level == 1 else (least, leaves, _0)
        for i in range(count):
            parent = np.uint64(nodes[i])
            first = below + parent * np.uint64(WAYS)
            sums[here + parent] = (_sum(sums, first) + _sum(sums, first + _2)) + (
                _sum(sums, first + _4) + _sum(sums, first + _4 + _2)
            )
            least[here + parent - leaves] = _least(bits, first - offset, less)
    sums.view(np.uint64)[_MIN_MASS] = min(least[-1], _INFINITY - _1) + _1


@inline
def _mass(priority: float, alpha: float, eps: float) -> float:
    return (priority + eps) ** alpha


@kernel(
    "void(float64[::1], uint64[::1], int64[::1], float64[::1], float64, float64, int64, int64, float64[::1])"
)
def _insert(
    sums: Floats,
    least: NDArray[np.uint64],
    starts: Int64s,
    withheld: Floats,
    alpha: float,
    eps: float,
    first: int,
    count: int,
    priorities: Floats,
) -> None:
    priority = mass = -1.0
    highest = sums[_MAX_PRIORITY]
    masses = withheld if withheld.size else sums
    for i in range(count):
        given = priorities[i] if priorities.size else DEFAULT_PRIORITY
        wanted = given if given >= 0 else highest if highest > 0 else 1.0
        if wanted != priority:
            priority, mass, highest = wanted, _mass(wanted, alpha, eps), max(highest, wanted)
        masses[first + i] = mass
    if not withheld.size:
        _refresh(sums, least, starts, np.arange(first, first + count))
    sums[_MAX_PRIORITY] = highest


@kernel("void(float64[::1], uint64[::1], int64[::1], float64[::1], uint8[::1], int64[::1])")
def refresh_leaves(
    sums: Floats, least: NDArray[np.uint64], starts: Int64s, withheld: Floats, states: States, slots: Int64s
) -> None:
    """Catch up with `slots` that have become drawable or ceased to be. It overwrites `slots`."""
    for slot in slots:
        sums[slot] = withheld[slot] if states[slot] & DRAWABLE else 0
    _refresh(sums, least, starts, slots)


@kernel(
    "void(float64[::1], uint64[::1], int64[::1], uint8[::1], int64, float64, float64, int64[:, ::1], "
    "int64, int64, int64)"
)
def _update(
    sums: Floats,
    least: NDArray[np.uint64],
    starts: Int64s,
    states: States,
    capacity: int,
    alpha: float,
    eps: float,
    update: Int64s,
    shards: int,
    inserted: int,
    removed_count: int,
) -> None:
    """Set the priorities of those rows that are still stored."""
    highest = sums[_MAX_PRIORITY]
    max_age = min(inserted - removed_count, capacity)
    ids, priorities = update[0], update[1].view(np.float64)
    slots, count = np.empty(ids.size, np.int64), 0
    head = inserted % capacity
    for i in range(ids.size):
        number = ids[i] & NUMBER_MASK
        age = inserted - (number if shards == 1 else number // shards)
        slot = head - age + (capacity if age > head else 0)
        if 0 < age <= max_age and (not states.size or states[slot] & DRAWABLE):
            slots[count], count = slot, count + 1
            native.prefetch(least.ctypes.data + 8 * (slot >> 3))
            sums[slot] = _mass(priorities[i], alpha, eps)
            highest = max(highest, priorities[i])
    _refresh(sums, least, starts, slots[:count])
    sums[_MAX_PRIORITY] = highest


@inline
def _choose(child: np.uint64, half: np.uint64, target: float, left: float) -> tuple[np.uint64, float]:
    """Moves past the left half if the target lies beyond it, without a branch to mispredict.

    LLVM makes one of a float times a bool, unless the CPU has AVX-512. It makes none of `copysign`.
    """
    beyond = 0.5 + math.copysign(0.5, target - left)
    return child + half * np.uint64(target >= left), target - left * beyond


@kernel("void(float64[::1], int64[::1], float64[::1], int64[:, ::1])")
def descend(sums: Floats, starts: Int64s, targets: Floats, draw: Int64s) -> None:
    """Fills in the slots and masses at these shares of the total, and uses them up."""
    nodes, masses = draw[SLOT], draw[MASS].view(np.float64)
    total = sums[starts[-1]]
    scale = 1.0 if total > 1e-200 else 2.0**600  # Subnormal targets would be too coarse.
    for i in range(nodes.size):
        nodes[i], targets[i] = 0, targets[i] * (total * scale)
    for level in range(len(starts) - 2, -1, -1):
        start, below = starts[level], sums.ctypes.data + 8 * starts[max(level - 1, 0)]
        for i in range(nodes.size):
            child, target = np.uint64(start + nodes[i] * WAYS), targets[i]
            child, target = _choose(child, _4, target, (_sum(sums, child) + _sum(sums, child + _2)) * scale)
            child, target = _choose(child, _2, target, _sum(sums, child) * scale)
            child, target = _choose(child, _1, target, sums[child] * scale)
            while sums[child] == 0:  # Rounding overshot: take the very end of the last child with mass.
                child, target = child - _1, math.inf
            nodes[i], targets[i], masses[i] = np.int64(child) - start, target, sums[child]
            if level:
                native.prefetch(below + 8 * WAYS * nodes[i])


@kernel("void(float64[::1], int64[::1], uint64[::1], int64[:, ::1])")
def _draw(sums: Floats, starts: Int64s, random: NDArray[np.uint64], draw: Int64s) -> None:
    descend(sums, starts, uniforms(random, draw.shape[1]), draw)


class PriorityTree:
    def __init__(self, capacity: int, sampler: Prioritized, states: States | None = None) -> None:
        """With a census's `states`, a new row's mass is withheld until the row is drawable."""
        self._states = np.empty(0, np.uint8) if states is None else states
        self._withheld = np.zeros(len(self._states))
        self._capacity = capacity
        widths = [aligned(capacity, WAYS)]
        while widths[-1] > WAYS:
            widths.append(aligned(widths[-1] // WAYS, WAYS))
        self._starts = np.cumsum([0, *widths])  # leaves first, and the root last
        nodes = int(self._starts[-1]) + 1
        self._sums = host.empty(8 * (nodes + 2)).view(np.float64)
        # For nodes above the leaves, the bits of the least mass, less one. Positive floats are in the order
        # of their bits, and zero wraps round to come last.
        self._least = host.empty(8 * (nodes - widths[0])).view(np.uint64)
        self._sums[:], self._least[:] = 0, 2**64 - 1
        self._sums[_MIN_MASS] = math.inf
        self._top = self._sums[_TOTAL:].data
        self.arrays = (self._sums, self._least, self._starts, self._withheld)  # for the kernels in `commit`
        # With a random state and a draw, this fills in the slots and masses. The total must not be zero.
        self.pick = partial(native.direct(_draw), self._sums, self._starts)
        # (first slot, count, priorities) sets consecutive slots. Empty priorities are all the default.
        self.insert = partial(native.direct(_insert), *self.arrays, sampler.alpha, sampler.eps)
        self.update = partial(
            native.direct(_update),
            self._sums,
            self._least,
            self._starts,
            self._states,
            capacity,
            sampler.alpha,
            sampler.eps,
        )

    @property
    def total(self) -> float:
        return self._top[_TOTAL]

    @property
    def least(self) -> float:
        """The least mass that can be drawn."""
        return self._top[_MIN_MASS]

    @property
    def highest(self) -> float:
        """The highest priority so far, which a new row gets by default."""
        return self._top[_MAX_PRIORITY]

    @highest.setter
    def highest(self, priority: float) -> None:
        self._sums[_MAX_PRIORITY] = priority

    def clear_slots(self, first: int, count: int) -> None:
        self._sums[first : first + count] = 0
        _refresh(self._sums, self._least, self._starts, np.arange(first, first + count))

    def masses(self) -> Floats:
        """By slot, with those that are withheld."""
        drawn = self._sums[: self._capacity]
        return np.where(self._states & DRAWABLE, drawn, self._withheld) if len(self._states) else drawn

    def leaves(self) -> Floats:
        """Where masses are put, by slot, before `rebuild`."""
        return self._withheld if len(self._states) else self._sums[: self._capacity]

    def rebuild(self, count: int, highest: float) -> None:
        self.highest = highest
        if len(self._states):
            refresh_leaves(*self.arrays, self._states, np.arange(count))
        else:
            _refresh(self._sums, self._least, self._starts, np.arange(count))
