"""Restores episodes. Steps that go to another shard take along copies of those that their windows need."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conduit_hpc.memory.base import Int64s
from conduit_hpc.table.census import COUNTED, DRAWABLE, STALE
from conduit_hpc.table.episodes import EpisodeShard
from conduit_hpc.table.links import NEXT, NONE, PREVIOUS
from conduit_hpc.table.rules import Reach
from conduit_hpc.table.saving import dealing
from conduit_hpc.table.saving.rowsets import RowsReader
from conduit_hpc.table.saving.saved import SavedTable

MOST_LAYERS = 32
LINKS = ("next", "previous")


class Steps(NamedTuple):
    """Those of one shard, oldest first."""

    sources: Int64s
    rows: Int64s
    is_copy: np.ndarray


def _along(links: np.ndarray, rows: Int64s, steps: int, seen: np.ndarray) -> None:
    """Marks what is within so many links of the rows."""
    for _ in range(steps):
        rows = links[rows]
        rows = rows[rows >= 0]
        seen[rows := rows[~seen[rows]]] = True


def deal_steps(saved: SavedTable, reach: Reach, capacities: Sequence[int], shard: int) -> Steps:
    """If the copies leave too little room, the oldest steps are evicted."""
    # Each layer costs a copy of the context, and too few would mix the ages of rows.
    context = max(saved.most("streams") * reach.overlap, 1)
    layers = min(max(math.isqrt(min(filter(None, capacities)) // context) // 4, 1), MOST_LAYERS)
    parts = [np.empty((4, 0), np.int64)]
    for source, (edges, starts, counts) in dealing.layers_of(saved.sizes, capacities, shard, layers).items():
        after, before = (saved.links(source, name) for name in LINKS)
        states = saved.by_row(source, "states")
        own = np.zeros(len(states), bool)
        for start, count in zip(starts, counts, strict=True):
            own[start : start + count] = True
        drawn = own & (states & DRAWABLE > 0)
        ahead, behind = drawn.copy(), drawn.copy()
        _along(after, np.flatnonzero(drawn), reach.ahead, ahead)
        _along(before, np.flatnonzero(drawn), reach.behind, behind)
        rows = np.flatnonzero(own & (states != 0) | ahead | behind)
        parts.append(
            np.stack([np.searchsorted(edges, rows, "right"), np.full(len(rows), source), rows, ~own[rows]])
        )
    layer, sources, rows, is_copy = np.concatenate(parts, 1)
    order = np.argsort(layer, kind="stable")[max(len(layer) - capacities[shard], 0) :]
    return Steps(sources[order], rows[order], is_copy[order] > 0)


def relink(shard: EpisodeShard, saved: SavedTable, steps: Steps, first: int, behind: int) -> None:
    """Follows the restoring of the steps' records and states."""
    slots, states = (first + np.arange(len(steps.rows))) % shard.capacity, shard.census.states
    states[slots[steps.is_copy]] &= STALE
    for source in np.unique(steps.sources).tolist():
        rows, its_slots = (part[steps.sources == source] for part in (steps.rows, slots))
        slot_of = np.full(saved.sizes[source], NONE, np.int32)
        slot_of[rows] = its_slots
        after, before = (saved.links(source, name)[rows] for name in LINKS)
        for line, links in [(NEXT, after), (PREVIOUS, before)]:
            shard.links[its_slots, line] = np.where(links < 0, links, slot_of[links.clip(0)])
        if shard.keeps_rewards:
            shard.links.view(np.float64)[its_slots, 1] = saved.by_row(source, "rewards")[rows]
        bare = its_slots[(before >= 0) & (slot_of[before.clip(0)] == NONE)]  # Their stacks lack a frame.
        for _ in range(behind):
            states[bare] &= ~np.uint8(DRAWABLE)
            bare = shard.links[bare, NEXT]
            bare = bare[bare >= 0]
    if (copy_indices := np.flatnonzero(states[slots] & (COUNTED | STALE) == 0)).size:
        shard.copies_end = first + int(copy_indices[-1]) + 1
    _restore_finals(shard, saved, steps, first)


def _restore_finals(shard: EpisodeShard, saved: SavedTable, steps: Steps, first: int) -> None:
    store, finals, readers = shard.store, np.full(len(steps.rows), NONE), {}
    for source in np.unique(steps.sources).tolist():
        ended = saved.row_numbers(source, "ended", saved.column(source, "ended").whole())
        final_of = np.full(saved.sizes[source], NONE)
        final_of[ended] = np.arange(len(ended))
        finals[steps.sources == source] = final_of[steps.rows[steps.sources == source]]
        readers[source] = RowsReader(saved.archive(source), f"{saved.group}/finals", store.schema)
    ending, done = np.flatnonzero(finals >= 0), 0
    for source, start, count in dealing.runs_of(steps.sources[ending], finals[ending]):
        for at in range(start, start + count, readers[source].block_rows):
            rows = readers[source].read(at, min(readers[source].block_rows, start + count - at))
            serials, done = first + ending[done : done + rows.size], done + rows.size
            slots = serials % shard.capacity
            first_address, spans = store.append_finals(rows, shard.write_count, 0)
            store.finals[slots] = first_address + store.schema.record_size * np.arange(rows.size)
            if rows.flats:
                store.spans[:, shard.capacity + slots] = spans
