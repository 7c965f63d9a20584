"""The rows that have left a queue's shard and that no learner has taken yet. A checkpoint needs them back."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conduit_hpc.plane.minutes import LearnerRecord
from conduit_hpc.plane.quotas import SOURCE, Step
from conduit_hpc.table.queues import QueueShard
from conduit_hpc.table.rows import Rows


@dataclass
class Loan:
    place: tuple[int, int]  # in the queue: its step, and its piece of that
    learner: int
    batch: int  # the learner's count once it has taken this
    serial: int
    count: int
    rows: Rows | None = None  # a copy, once the ring cannot keep them


class Loans:
    def __init__(self, shard: QueueShard, me: int, learners: int) -> None:
        self._shard, self._me, self._steps = shard, me, 0
        self._batches = np.zeros(learners, np.int64)
        self.open: deque[Loan] = deque()
        self._uncounted_learners: set[int] = set()

    def lend(self, steps: Sequence[Step]) -> None:
        """Comes before their draws."""
        serial = self._shard.removed
        for pieces, served in steps:
            if pieces is None:
                continue
            self._steps += 1
            self._batches += np.asarray(served, bool)
            for index in np.flatnonzero(pieces[:, SOURCE] == self._me).tolist():
                _, learner, _, count = pieces[index].tolist()
                self.open.append(Loan((self._steps, index), learner, self._batches[learner], serial, count))
                serial += count

    def settle(self, learners: LearnerRecord) -> None:
        taken = learners.taken
        if self._uncounted_learners:
            # A waiting learner has no batch left, so `taken` is its count without the discarded ones.
            waiting_learners = [learner for learner in self._uncounted_learners if learners.waiting[learner]]
            self._batches[waiting_learners] = [taken[learner] for learner in waiting_learners]
            self._uncounted_learners.difference_update(waiting_learners)
        if self.open:
            self.open = deque(loan for loan in self.open if taken[loan.learner] < loan.batch)

    def clear(self) -> None:
        """Forget all loans. Each learner discards its untaken batches, and gets no more until it waits."""
        self.open.clear()
        self._uncounted_learners = set(range(len(self._batches)))

    def secure(self, incoming: int | None = None) -> None:
        """Copies those that so many new rows would overwrite, or else all."""
        shard = self._shard
        if incoming is None:
            kept = shard.write_count
        else:
            kept = (
                shard.removed - shard.spare
                if shard.store.schema.ragged
                else shard.write_count + incoming - shard.capacity
            )
        for loan in self.open:
            if loan.serial < kept and loan.rows is None:
                loan.rows = shard.read(np.arange(loan.serial, loan.serial + loan.count) % shard.capacity)
