"""The small record that every owner shows the others in each round."""

from typing import Any, NamedTuple

import numpy as np

from conduit_hpc.memory.base import Floats, Int64s


class ShardRecord(NamedTuple):
    size: Any
    inserted: Any
    filled: Any  # slots written since the last `clear`, which copies of rows take too
    dropped: Any
    offered: Any  # new rows in this owner's inboxes
    is_due: Any  # A segment of those is full, or cannot wait.
    backlog: Any  # restored rows that a queue has had no room for yet. They are all that is offered.
    group_remainder: Any  # offered rows that complete a group which is partly in the queue
    context: Any  # the rows that its writers' episodes would have to take along to another shard
    mass: Any
    least_mass: Any
    highest_priority: Any
    oldest_version: Any
    requests: Any  # row requests that this owner's clients wait for


class LearnerRecord(NamedTuple):
    """Counts of batches leave out those that the learner discarded."""

    credit: Any = 0  # empty slots
    asked: Any = 0
    delivered: Any = 0
    taken: Any = 0  # Only a queue's learner keeps this up to date between checkpoints.
    waiting: Any = False  # It is inside `sample`, and has no batch left.
    blocked: Any = False  # It writes no more until it gets one, or it has returned.
    version: Any = 0
    generation: Any = 0


class Minutes(NamedTuple):
    """What all owners know of one table in one round."""

    shards: ShardRecord  # with an array of every owner's values in each field
    total: ShardRecord
    learners: LearnerRecord  # with a list of every learner's values in each field
    actors: int
    stopping: bool
    signalled: bool


class Agenda:
    """Lays out an owner's record of one table: its shard's, with room for as many learners as any has."""

    _SHARD, _LEARNER = len(ShardRecord._fields), len(LearnerRecord._fields)

    def __init__(self, homes: Int64s) -> None:
        """`homes` is each learner's owner."""
        order = np.argsort(homes, kind="stable")
        places = np.empty_like(homes)
        places[order] = np.arange(len(homes)) - np.searchsorted(homes[order], homes[order])
        self.width = self._SHARD + self._LEARNER * (int(places.max()) + 1)
        self._owners, self._columns = (
            homes,
            self._SHARD + self._LEARNER * places + np.arange(self._LEARNER)[:, None],
        )

    def read(self, records: Floats, actors: int, stopping: bool, signalled: bool) -> Minutes:
        shards = records[:, : self._SHARD].T.copy()
        learners = LearnerRecord(*records[self._owners, self._columns].astype(np.int64).tolist())
        return Minutes(
            ShardRecord(*shards), ShardRecord(*shards.sum(1).tolist()), learners, actors, stopping, signalled
        )
