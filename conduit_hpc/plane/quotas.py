"""Who sends how many rows to whom. Every owner computes the same answer from the same records.

An answer is a list of pieces, with about one for each owner and learner, and never one for each pair.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.memory.native import kernel

SOURCE, TAKER, OFFSET, COUNT = range(4)
NO_PIECES: Int64s = np.empty((0, 4), np.int64)
NO_ROUTES: Int64s = np.empty((0, 3), np.int64)


class Piece(NamedTuple):
    """`count` rows from shard `source`, which follow the first `offset` rows of their taker."""

    source: int
    taker: int
    offset: int
    count: int  # type: ignore[assignment]


class Step(NamedTuple):
    """One batch for each learner that is `served`. None in place of pieces ends their iteration."""

    pieces: Int64s | None
    served: Sequence[int]


@kernel("int64[:, ::1](int64[::1], int64[::1], int64[::1], int64[:, ::1])")
def _match(supply: Int64s, demand: Int64s, homes: Int64s, routes: Int64s) -> Int64s:
    left, served = supply.copy(), np.zeros(len(demand), np.int64)
    pieces = np.empty((len(supply) + 2 * len(demand) + len(routes), 4), np.int64)

    def give(used: int, source: int, taker: int, most: int) -> int:
        count = min(left[source], demand[taker] - served[taker], most)
        if count > 0:
            pieces[used, SOURCE], pieces[used, TAKER] = source, taker
            pieces[used, OFFSET], pieces[used, COUNT] = served[taker], count
            left[source] -= count
            served[taker] += count
        return used + (count > 0)

    used = spare = 0
    for taker in range(len(demand)):
        used = give(used, homes[taker], taker, demand[taker])
    for route in range(len(routes)):
        used = give(used, routes[route, 0], routes[route, 1], routes[route, 2])
    for taker in range(len(demand)):
        while served[taker] < demand[taker] and spare < len(left):
            used = give(used, spare, taker, demand[taker])
            spare += left[spare] == 0
    return pieces[:used]


def match(supply: Int64s, demand: Int64s, homes: Int64s, routes: Int64s = NO_ROUTES) -> Int64s:
    """Serves each taker from its home shard, then along the plan's routes, and then in topology order."""
    return _match(supply, demand, homes, routes)


@kernel("int64[:, ::1](int64[:, ::1], int64[::1], int64)")
def concerning(pieces: Int64s, homes: Int64s, owner: int) -> Int64s:
    """Those that an owner sends, or gets for its learners."""
    chosen, count = np.empty(len(pieces), np.int64), 0
    for index in range(len(pieces)):
        chosen[count] = index
        count += (pieces[index, SOURCE] == owner) | (homes[pieces[index, TAKER]] == owner)
    return pieces[chosen[:count]]


@kernel("int64[::1](float64[::1], int64, float64)")
def shares(masses: Floats, rows: int, uniform: float) -> Int64s:
    """Splits `rows` by systematic rounding: each share is within one of exact, and exact on average."""
    edges, counts, done = np.cumsum(masses), np.empty(len(masses), np.int64), 0
    for index in range(len(masses)):
        end = int(min(edges[index] / edges[-1] * rows + uniform, rows))
        counts[index], done = end - done, end
    return counts


def whole_shares(counts: Int64s, rows: int, offset: int) -> Int64s:
    """As `shares`, in exact arithmetic, so that none exceeds its count. `offset` is below their sum."""
    edges = np.cumsum(counts)
    return np.diff((edges * rows + offset) // edges[-1], prepend=0)


def _first(amounts: Int64s, total: int, order: Int64s) -> Int64s:
    """As much of each amount, taken in this order, as adds up to `total`."""
    ordered = amounts[order]
    taken = np.empty_like(amounts)
    taken[order] = np.clip(total - (np.cumsum(ordered) - ordered), 0, ordered)
    return taken


def deal(offered: Int64s, inserted: Int64s, capacities: Int64s, slack: int) -> Int64s:
    """New rows for a ring: a shard gets its share of all rows so far, and may keep `slack` more of its own.

    No shard evicts a row while another has room.
    """
    new, capacity = int(offered.sum()), int(capacities.sum())
    laps, rest = divmod(int(inserted.sum()) + new, capacity)
    fair = laps * capacities + np.ceil(capacities * (rest / capacity)).astype(np.int64)
    limit = fair + np.minimum(slack, capacities)
    if laps:
        owed = np.maximum(capacities - inserted, 0)
    else:
        owed, limit = np.zeros_like(capacities), np.minimum(limit, capacities)
    owners = np.arange(len(offered))
    kept = _first(np.maximum(np.minimum(limit - inserted, offered) - owed, 0), new - int(owed.sum()), owners)
    taken = owed + kept
    lacking = np.maximum(fair - inserted - taken, 0)
    taken += _first(lacking, new - int(taken.sum()), np.argsort(-lacking, kind="stable"))
    return match(offered, taken, owners)


def ration(offered: Int64s, room: int, turn: int) -> Int64s:
    """As many of the offered rows as there is room for. Owners take turns at being first."""
    return offered if offered.sum() <= room else _first(offered, room, np.roll(np.arange(len(offered)), turn))


def enqueue(offered: Int64s, room: Int64s, turn: int) -> Int64s:
    """Route new rows into a queue, in which they take the order of the pieces.

    Each owner's pieces are consecutive, and only the last owner's offer can be admitted in part.
    """
    pieces = match(ration(offered, int(room.sum()), turn), room, np.arange(len(offered)))
    if len(pieces) > 1:
        pieces = pieces[np.argsort((pieces[:, SOURCE] + turn) % len(offered), kind="stable")]
    return pieces


def enqueue_after_remainder(remainder: Int64s, offered: Int64s, room: Int64s, turn: int) -> Int64s:
    """As `enqueue`, but first admit `remainder`: one owner's rows that complete the queue's last group."""
    first_pieces = enqueue(remainder, room, turn)
    remaining_room = room.copy()
    np.subtract.at(remaining_room, first_pieces[:, TAKER], first_pieces[:, COUNT])
    return np.concatenate([first_pieces, enqueue(offered - remainder, remaining_room, turn)])


def evenly(rows: int, learners: int) -> Int64s:
    return (rows + learners - 1 - np.arange(learners)) // learners


class StreamRoutes:
    """New steps of episodes. An owner's all go to one shard, for as long as that keeps to its share.

    A move costs a copy of the `context`, so the slack grows with it: neither then wastes more than the other.
    """

    def __init__(self, capacities: Int64s) -> None:
        self._capacities, self._takers = capacities, np.arange(len(capacities))

    def deal(self, offered: Int64s, filled: Int64s, context: Int64s) -> Int64s:
        capacities, takers = self._capacities, self._takers
        sources = offered.nonzero()[0]
        filled = filled + np.bincount(takers, offered, len(takers)).astype(np.int64)
        leads = filled - capacities * (filled.sum() / capacities.sum())
        slacks = np.maximum(np.sqrt(capacities[takers] * context), capacities[takers] / 32)
        is_filling = (filled < capacities).any()
        is_cramped = capacities[takers] < np.minimum(2 * context + offered, capacities.max())
        crowded = is_cramped | (leads[takers] > slacks) | (is_filling & (filled > capacities)[takers])
        for source in sources[(crowded | (takers != np.arange(len(takers))))[sources]].tolist():
            old, rows = takers[source], offered[source] + context[source]
            needed = rows + context[source]
            lags = np.where(capacities >= min(needed, capacities.max()), -leads, -np.inf)
            new = source if lags[source] > slacks[source] / 2 else int(lags.argmax())
            has_room = is_cramped[source] or (
                filled[old] > capacities[old] and filled[new] + needed < capacities[new]
            )
            gains = leads[old] - leads[new] > rows + slacks[source] and (crowded[source] or new == source)
            if new != old and (has_room or gains):
                takers[source] = new
                for counts in (filled, leads):
                    counts[old], counts[new] = counts[old] - offered[source], counts[new] + rows
        return np.stack([sources, takers[sources], 0 * sources, offered[sources]], 1)


class QueueOrder:
    """Which shard holds each row of a queue, oldest first, as runs. Every owner keeps the same copy."""

    def __init__(self) -> None:
        self._runs: deque[list[int]] = deque()
        self.size = 0

    def push(self, pieces: Int64s) -> None:
        for _, shard, _, count in pieces.tolist():
            self.size += count
            if self._runs and self._runs[-1][0] == shard:
                self._runs[-1][1] += count
            else:
                self._runs.append([shard, count])

    def runs_in(self, shard: int) -> list[tuple[int, int]]:
        """Each with its place among all runs, and its rows."""
        return [(place, count) for place, (its, count) in enumerate(self._runs) if its == shard]

    def survivors(self, shard: int, fresh: NDArray[np.bool_]) -> Int64s:
        """For each of the shard's runs, the number of its rows that are fresh. Other runs get 0."""
        shards, counts = np.array(self._runs, np.int64).reshape(-1, 2).T
        ends = np.cumsum(counts * (shards == shard))
        return np.diff(np.append(0, np.cumsum(fresh))[ends], prepend=0)

    def shrink(self, counts: Int64s) -> None:
        runs = zip(self._runs, counts.tolist(), strict=True)
        self._runs, self.size = (
            deque([shard, count] for (shard, _), count in runs if count),
            int(counts.sum()),
        )

    def pop(self, demand: Sequence[int]) -> Int64s:
        """The oldest rows, in order, as many for each learner as it demands."""
        pieces = []
        self.size -= sum(demand)
        for learner, wanted in enumerate(demand):
            offset = 0
            while offset < wanted:
                run = self._runs[0]
                count = min(run[1], wanted - offset)
                pieces.append((run[0], learner, offset, count))
                offset, run[1] = offset + count, run[1] - count
                if not run[1]:
                    self._runs.popleft()
        return np.array(pieces, np.int64).reshape(-1, 4)
