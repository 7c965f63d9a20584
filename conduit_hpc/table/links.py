"""Links each step to its neighbours in its episode, and finds the windows that a new step completes."""

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.base import Int64s
from conduit_hpc.memory.native import inline, kernel
from conduit_hpc.table.census import DRAWABLE, DRAWABLES, STALE, States
from conduit_hpc.table.rows import (
    CONTEXT,
    FINAL,
    POSITION_SHIFT,
    REWARD,
    STEP,
    TERMINATED,
    UNLINKED,
    stream_of,
)

# Links are an int32 matrix with a line for each slot: two slots, then the step's reward as a float64.
Links = NDArray[np.int32]
NEXT, PREVIOUS = range(2)
NONE, ENDS_TERMINATED, ENDS_TRUNCATED = -1, -2, -3  # in place of a slot


_stream_of = inline(stream_of)
_at = np.uint64  # Unsigned indices spare Numba its check for negative ones.


@inline
def _slot_of(serial: int, head_serial: int, head: int, capacity: int) -> int:
    slot = head - (head_serial - serial)
    return slot + capacity if slot < 0 else slot


@kernel("UniTuple(int64, 2)(int64[:, :])")
def survey(labels: Int64s) -> tuple[int, int]:
    """One more than the highest stream, and the number of final observations."""
    highest = finals = 0
    for step in labels[STEP]:
        highest, finals = max(highest, _stream_of(step)), finals + (step & FINAL)
    return highest + 1, finals


@kernel(
    "int64(int32[:, ::1], uint8[::1], int64[::1], int64[:, ::1], int64[:, :], int64, int64, int64, "
    "UniTuple(int64, 3), int64[::1], int64[::1])"
)
def link(
    links: Links,
    states: States,
    counts: Int64s,
    recent: Int64s,
    labels: Int64s,
    serial: int,
    filled: int,
    removed_count: int,
    reach: tuple[int, int, int],
    ended: Int64s,
    changed: Int64s,
) -> int:
    """Links the labelled rows, whose steps have the serials from `serial` up to `filled`, within one lap.

    `recent` has each stream's last serials, by position modulo a power of two. `ended` gets the slot before
    each final observation. Unless it is empty, `changed` gets the slots that become drawable or cease to be,
    and their number is returned. Linking a final observation again changes nothing.
    """
    (behind, ahead, stride), capacity, wrap = reach, len(links), recent.shape[1] - 1
    slot, oldest = serial % capacity, max(filled - capacity, removed_count)
    steps, step_rewards = np.ascontiguousarray(labels[STEP]), np.ascontiguousarray(labels[REWARD])
    rewards, slots, serials = links.reshape(-1).view(np.int64), links.reshape(-1), recent.reshape(-1)
    endings = changes = drawables = 0
    for i in range(len(steps)):
        step = steps[_at(i)]
        line, position = _stream_of(step) * (wrap + 1), step >> POSITION_SHIFT
        before = serials[_at(line + ((position - 1) & wrap))]
        is_linked = (position > 0) & (before >= oldest) & (step & UNLINKED == 0)
        before = _slot_of(before, serial, slot, capacity) if is_linked else NONE
        start = last = position - ahead
        if step & FINAL:
            if is_linked:
                links[before, NEXT] = ENDS_TERMINATED if step & TERMINATED else ENDS_TRUNCATED
            ended[endings], endings, start, last = before, endings + 1, max(start, 0), position - 1
        else:
            later, left = slot, behind if serial - capacity >= removed_count else 0
            while left:  # These lose a frame of their stack.
                later, left = slots[_at(4 * later + NEXT)], left - 1
                if later < 0:
                    break
                if states[_at(later)] & DRAWABLE:
                    states[_at(later)], drawables = states[_at(later)] ^ DRAWABLE, drawables - 1
                    if changed.size:
                        changed[_at(changes)], changes = later, changes + 1
            slots[_at(4 * slot + NEXT)], slots[_at(4 * slot + PREVIOUS)] = NONE, before
            rewards[_at(2 * slot + 1)], serials[_at(line + (position & wrap))] = step_rewards[_at(i)], serial
            if is_linked:
                slots[_at(4 * before + NEXT)] = slot
            serial, slot = serial + 1, slot + 1 if slot + 1 < capacity else 0
        while 0 <= start <= last and not step & CONTEXT:
            is_whole = serials[_at(line + (max(start - behind, 0) & wrap))] >= oldest
            if is_whole and (stride == 1 or _at(start) % _at(stride) == 0):
                ready = _at(_slot_of(serials[_at(line + (start & wrap))], serial, slot, capacity))
                if not states[ready] & (STALE | DRAWABLE):
                    states[ready], drawables = states[ready] | DRAWABLE, drawables + 1
                    if changed.size:
                        changed[_at(changes)], changes = ready, changes + 1
            start += 1
    counts[DRAWABLES] += drawables
    return changes
