"""Kernels that change the slot states, the episode links and the priority tree together.

Python handles no signal inside a kernel, so each of them takes effect entirely or not at all.
"""

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.memory.native import direct, inline, kernel
from conduit_hpc.table import census, links
from conduit_hpc.table.census import WRITE_COUNT, States
from conduit_hpc.table.links import Links
from conduit_hpc.table.priorities import refresh_leaves
from conduit_hpc.table.rows import BLANK, FINAL, STEP

CensusArrays = tuple[States, Int64s, Int64s]  # `Census.arrays`
TreeArrays = tuple[Floats, NDArray[np.uint64], Int64s, Floats]  # `PriorityTree.arrays`, or NO_TREE
NO_TREE: TreeArrays = (np.empty(0), np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0))

_ARRAYS = (
    "Tuple((uint8[::1], int64[::1], int64[::1])), "
    "Tuple((float64[::1], uint64[::1], int64[::1], float64[::1])), int64[::1]"
)


@inline
def _refresh_tree(tree: TreeArrays, states: States, slots: Int64s) -> None:
    if tree[0].size and slots.size:
        refresh_leaves(tree[0], tree[1], tree[2], tree[3], states, slots)


@inline
def _admit_rows(
    census_arrays: CensusArrays, tree: TreeArrays, versions: Int64s, count: int, state: int, min_version: int
) -> None:
    states, counts, version_bounds = census_arrays
    slot = counts[WRITE_COUNT] % len(states)
    new_slots = np.arange(slot, slot + count if tree[0].size else slot)
    census.fill_states(states, counts, slot, count, state)
    if version_bounds.size:
        census.drop_stale_rows(states, counts, version_bounds, versions, slot, count, min_version)
    _refresh_tree(tree, states, new_slots)
    counts[WRITE_COUNT] += count


@direct
@kernel(f"void({_ARRAYS}, int64, int64, int64)")
def commit_rows(
    census_arrays: CensusArrays, tree: TreeArrays, versions: Int64s, count: int, state: int, min_version: int
) -> None:
    """Give the next `count` slots this `state`. They must not wrap around the ring."""
    _admit_rows(census_arrays, tree, versions, count, state, min_version)


@direct
@kernel(
    f"void({_ARRAYS}, int64, int64, int64, int32[:, ::1], int64[:, ::1], int64[:, :], int64, "
    "UniTuple(int64, 3), int64[::1], int64[:, :, ::1], int64, int64, int64[:, :, ::1])"
)
def commit_steps(
    census_arrays: CensusArrays,
    tree: TreeArrays,
    versions: Int64s,
    count: int,
    state: int,
    min_version: int,
    step_links: Links,
    recent: Int64s,
    labels: Int64s,
    removed_count: int,
    extent: tuple[int, int, int],
    final_addresses: Int64s,
    spans: Int64s,
    record_size: int,
    final_address: int,
    final_spans: Int64s,
) -> None:
    """As `commit_rows`, and link the `count` steps and the final observations that `labels` describes.

    The final observations' records start at `final_address`, and `final_spans` has their ragged values.
    """
    states, counts, _ = census_arrays
    lookback, lookahead, _ = extent
    final_count = labels.shape[1] - count
    changed_slots = np.empty(
        count * (lookback + 1) + final_count * lookahead if tree[0].size else 0, np.int64
    )
    ended_slots = np.empty(final_count, np.int64)
    first = counts[WRITE_COUNT]
    _admit_rows(census_arrays, tree, versions, count, state, min_version)
    change_count = links.link(
        step_links,
        states,
        counts,
        recent,
        labels,
        first,
        first + count,
        removed_count,
        extent,
        ended_slots,
        changed_slots,
    )
    column = -1
    for index in range(final_count):
        column += 1
        while not labels[STEP, column] & FINAL:
            column += 1
        slot = ended_slots[index]
        if slot < 0:
            continue
        final_addresses[slot] = final_address + index * record_size
        if labels[STEP, column] & BLANK:
            final_addresses[slot] = 0  # which the gather reads as zeros
        for field in range(len(spans)):
            spans[field, len(states) + slot, 0] = final_spans[field, index, 0]
            spans[field, len(states) + slot, 1] = final_spans[field, index, 1]
    _refresh_tree(tree, states, changed_slots[:change_count])


@direct
@kernel(f"void({_ARRAYS}, int64)")
def expire_rows(census_arrays: CensusArrays, tree: TreeArrays, versions: Int64s, min_version: int) -> None:
    """Drop the rows that are older than `min_version`."""
    states, counts, version_bounds = census_arrays
    used_slot_count = min(counts[WRITE_COUNT], len(states))
    dropped_slots = census.expire(states, counts, version_bounds, versions, used_slot_count, min_version)
    _refresh_tree(tree, states, dropped_slots)
