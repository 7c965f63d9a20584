"""Which saved rows go to which shard. Every shard works its own part out from the same counts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conduit_hpc.memory.base import Int64s


class Run(NamedTuple):
    source: int  # a saved shard
    start: int
    rows: int


def edges_of(total: int, capacities: Sequence[int]) -> list[int]:
    """Where each shard's share of a total starts, and the last one ends."""
    whole = sum(capacities)
    return [total * int(edge) // whole for edge in np.cumsum([0, *capacities])]


def window(runs: Sequence[Run], start: int, stop: int) -> list[Run]:
    """The rows from `start` to `stop` of all the runs, end to end."""
    parts, at = [], 0
    for source, first, rows in runs:
        if (low := max(start, at)) < (high := min(stop, at + rows)):
            parts.append(Run(source, first + low - at, high - low))
        at += rows
    return parts


def layers_of(
    sizes: Sequence[int], capacities: Sequence[int], shard: int, layers: int
) -> dict[int, tuple[Int64s, ...]]:
    """For each saved shard that this one takes from: where its layers start, and this one's part of each.

    A layer is rows of about the same age. Every shard gets some of each, so all go on evicting the oldest.
    """
    edges, sources = np.array(edges_of(sum(sizes), capacities)), dict[int, tuple[Int64s, ...]]()
    wholes = [Run(source, 0, size) for source, size in enumerate(sizes)]
    for source, _, _ in window(wholes, edges[shard], edges[shard + 1]):
        shares = np.diff(np.clip(edges - sum(sizes[:source]), 0, sizes[source]))
        takers = np.flatnonzero(shares)
        counts = np.diff(
            np.arange(layers + 1)[:, None] * shares[takers] // layers, axis=0
        )  # by layer and taker
        starts = (np.cumsum(counts) - counts.ravel()).reshape(counts.shape)
        mine = int(np.searchsorted(takers, shard))
        sources[source] = starts[:, 0], starts[:, mine], counts[:, mine]
    return sources


def runs_of(sources: Int64s, rows: Int64s) -> list[Run]:
    """Single rows, as runs."""
    firsts = np.flatnonzero((np.diff(rows, prepend=-2) != 1) | (np.diff(sources, prepend=-1) != 0))
    counts = np.diff(firsts, append=len(rows))
    return list(map(Run, sources[firsts].tolist(), rows[firsts].tolist(), counts.tolist()))
