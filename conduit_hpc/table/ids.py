"""Row ids. They are never reused, and they tell which table and which shard hold the row.

An id is `tag << 52 | base + serial * shards + shard`, where the serial counts the shard's rows. The base
is 0 until saved rows are dealt to other shards. That starts an era above all ids so far, and those rows
keep the ids that they have.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from conduit_hpc.memory.base import Int64s
from conduit_hpc.memory.native import kernel
from conduit_hpc.table.checks import vector

TAG_SHIFT = 52
NUMBER_MASK = (1 << TAG_SHIFT) - 1
TAGS = 2047
NO_ID = -1

_recent_tags: set[int] = set()
_holders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def new_tag(seed: np.random.SeedSequence, holder: object) -> int:
    """A tag that no living or recent table of this process has. A seeded program gets the same each run."""
    if len(_recent_tags) == TAGS:
        _recent_tags.intersection_update(_holders if len(_holders) < TAGS else ())
    tag = int(seed.generate_state(1)[0]) % TAGS + 1
    while tag in _recent_tags:
        tag = tag % TAGS + 1
    hold_tag(tag, holder)
    return tag


def hold_tag(tag: int, holder: object) -> None:
    _recent_tags.add(tag)
    _holders[tag] = holder


class Era(NamedTuple):
    base: int
    shards: int


class Names:
    """The ids of one shard's rows."""

    def __init__(self, tag: int, index: int, shards: int, capacity: int) -> None:
        self.first, self.shards, self.base, self._capacity = tag << TAG_SHIFT | index, shards, 0, capacity
        self.inherited: Int64s = np.empty(0, np.int64)  # the ids of the rows from serial `_start` on
        self._start, self._order = 0, self.inherited

    def inherit(self, base: int, start: int, ids: Int64s) -> None:
        self.first += base
        self.base = base
        self.assign_ids(start, ids)

    def inherits(self, filled: int) -> bool:
        """Whether any row with an inherited id is left."""
        if filled >= self._start + len(self.inherited) + self._capacity:
            self.inherited = self._order = np.empty(0, np.int64)
        return len(self.inherited) > 0

    def issued(self, filled: int) -> int:
        return self.base + filled * self.shards

    def of(self, serials: Int64s) -> Int64s:
        ids = self.first + serials * self.shards if self.shards > 1 else self.first + serials
        if len(self.inherited):
            old = serials < self._start + len(self.inherited)
            ids[old] = self.inherited[serials[old] - self._start]
        return ids

    def assign_ids(self, start: int, ids: Int64s) -> None:
        """Let the rows from sequence number `start` on keep these `ids`. All earlier rows must be gone."""
        self._start = start
        self._order = np.argsort(ids, kind="stable")
        self.inherited = ids

    def find_sequence_numbers(self, ids: Int64s) -> Int64s:
        """Each id's sequence number in this shard. It is negative if the shard never had the id."""
        numbers = ids - self.first
        if self.shards > 1:
            numbers, remainders = np.divmod(numbers, self.shards)
            numbers[remainders != 0] = -1
        if len(self.inherited):
            numbers[numbers < self._start + len(self.inherited)] = -1
            found = self._order[np.searchsorted(self.inherited, ids, sorter=self._order) % len(self._order)]
            numbers = np.where(self.inherited[found] == ids, self._start + found, numbers)
        return numbers

    def rename(self, ids: Int64s) -> None:
        """Puts inherited ids in place of those that the rows would otherwise have."""
        ids[:] = self.of((ids - self.first) // self.shards)


class Directory:
    """Which shards may hold a row. An origin is a shard of some era."""

    def __init__(self, eras: Sequence[Era]) -> None:
        self._bases, self._shards = np.array(eras).T
        self._firsts = np.cumsum(self._shards) - self._shards
        self._holders = {int(self._firsts[-1]) + shard: {shard} for shard in range(eras[-1].shards)}

    def origins(self, ids: Int64s) -> Int64s:
        numbers = ids & NUMBER_MASK
        era = np.searchsorted(self._bases, numbers, "right") - 1 if len(self._bases) > 1 else 0
        return self._firsts[era] + numbers % self._shards[era]

    def enter(self, shard: int, origins: Sequence[int]) -> None:
        for origin in origins:
            self._holders.setdefault(origin, set()).add(shard)

    def split(self, update: Int64s) -> dict[int, Int64s]:
        """The columns of a matrix whose first line is ids, for each shard that they may concern."""
        origins, parts = self.origins(update[0]), dict[int, np.ndarray]()
        for origin in set(origins.tolist()):
            for shard in self._holders.get(origin, ()):
                parts[shard] = (origins == origin) | parts.get(shard, False)
        return {shard: update[:, its] for shard, its in parts.items()}


@kernel("int64(int64[::1], int64, int64, boolean)")
def first_foreign(ids: Int64s, tag: int, issued: int, allows_no_id: bool) -> int:
    """The index of the first id that is not among the first `issued` of this table, or -1."""
    for i in range(ids.size):
        if allows_no_id and ids[i] == NO_ID:
            continue
        if ids[i] >> TAG_SHIFT != tag or ids[i] & NUMBER_MASK >= issued:
            return i
    return -1


def check_ids(ids: Int64s, tag: int, issued: int, *, allows_no_id: bool = False) -> None:
    if (index := first_foreign(ids, tag, issued, allows_no_id)) >= 0:
        raise ValueError(f"ids must come from this table's batches, and {ids[index]} does not")


def convert_ids(ids: Any, tag: int, issued: int) -> Int64s:
    """The caller's ids as a vector. Each must be NO_ID, or among the first `issued` of this table."""
    ids = vector("ids", ids, np.int64)
    check_ids(ids, tag, issued, allows_no_id=True)
    return ids
