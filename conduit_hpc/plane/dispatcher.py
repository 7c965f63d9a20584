"""Decides what one table does in a round. Every owner runs the same copy on the same records."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from conduit_hpc.memory.base import Int64s
from conduit_hpc.plane import quotas
from conduit_hpc.plane.minutes import LearnerRecord, Minutes
from conduit_hpc.plane.quotas import COUNT, NO_PIECES, SOURCE, TAKER, Step
from conduit_hpc.planning.plan import TablePlan


class Orders(NamedTuple):
    """They are carried out in this order."""

    expire: int = 0  # Rows older than this version go. Such a round does nothing else.
    steps: Sequence[Step] = ()
    removed: int = 0  # rows that the steps take out of the table
    clear: bool = False
    admitted: Int64s = NO_PIECES
    generation: int | None = None  # of the steps, unless it is the current one


class Dispatcher(ABC):
    def __init__(self, table: TablePlan, homes: Int64s, seed: np.random.SeedSequence) -> None:
        """`homes` is each learner's owner."""
        # A queue is drawn only when all synchronous learners wait, so the first has then made its push.
        # If that failed, the others count a version that was never published, which no actor's row can have.
        is_synchronous_queue = table.spec.is_queue and not table.independent
        self._select_version: Callable[[Sequence[int]], int] = itemgetter(0) if is_synchronous_queue else max
        self._table, self._spec, self._homes = table, table.spec, homes
        self._capacities = np.array(table.capacities)
        self._everyone, self._step_rows = [True] * len(homes), len(homes) * table.batch_size
        self.random = np.random.default_rng(seed)
        self._routes = np.array(table.routes, np.int64).reshape(-1, 3)
        self._turn = 0
        self.generation = 0
        self.sampled_before = 0  # rows, in the runs that this one resumes
        self.is_open = False  # whether learners have begun a generation
        self.last_batch: int | None = (
            None  # for learners in step on a replay buffer, once the job is stopping
        )

    def decide(self, minutes: Minutes) -> Orders:
        if min_version := self.find_expiry_version(minutes):
            return Orders(expire=min_version)
        return self._serve(minutes)

    def find_expiry_version(self, minutes: Minutes) -> int:
        """Return the version below which rows must be dropped now, or 0 if no shard holds such a row."""
        if self._spec.max_staleness is None or not self._may_expire():
            return 0
        min_version = self._spec.oldest_allowed(self._select_version(minutes.learners.version))
        return min_version if minutes.shards.oldest_version.min() < min_version else 0

    def clear(self) -> None:  # noqa: B027
        """Account for the removal of all rows. Learners discard the batches that they have not taken."""

    def _may_expire(self) -> bool:
        return True

    @abstractmethod
    def _serve(self, minutes: Minutes) -> Orders: ...

    def _has_run_dry(self, minutes: Minutes) -> bool:
        """Whether learners wait, and nobody is left who could write."""
        learners = minutes.learners
        return (
            not (minutes.actors or minutes.total.offered) and all(learners.blocked) and any(learners.waiting)
        )

    def _in_turn(self, wanted: Sequence[int], batches: int) -> list[int]:
        """Shares out a number of batches among independent learners, who take turns at being first."""
        self._turn += 0 < batches < sum(wanted)
        return quotas.ration(np.array(wanted), batches, self._turn).tolist()

    def _enqueue(self, minutes: Minutes, room: Int64s) -> Int64s:
        if not minutes.total.offered:
            return NO_PIECES
        offered = minutes.shards.offered.astype(np.int64)
        turn = int(self.random.integers(len(room)))
        if not minutes.total.group_remainder:
            return quotas.enqueue(offered, room, turn)
        remainder = minutes.shards.group_remainder.astype(np.int64)
        return quotas.enqueue_after_remainder(remainder, offered, room, turn)


class ReplayDispatcher(Dispatcher):
    def __init__(self, table: TablePlan, homes: Int64s, seed: np.random.SeedSequence) -> None:
        super().__init__(table, homes, seed)
        self._batches = np.full(len(homes), table.batch_size)
        self._streams = quotas.StreamRoutes(self._capacities)
        self._lone_step = quotas.match(np.array([self._step_rows]), self._batches, homes * 0)

    def _serve(self, minutes: Minutes) -> Orders:
        needs = self._needs(minutes)
        least, most = min(needs), max(needs)
        served = [self._everyone] * least + [[need > step for need in needs] for step in range(least, most)]
        steps = [Step(self._draw(minutes, learners), learners) for learners in served]
        is_stuck = minutes.stopping and not minutes.total.mass and any(minutes.learners.waiting)
        if not steps and (is_stuck or (self._spec.pace and self._has_run_dry(minutes))):
            steps = [Step(None, minutes.learners.waiting)]
        return Orders(
            steps=steps, admitted=self._admit(minutes, sum(needs)) if minutes.total.offered else NO_PIECES
        )

    def _needs(self, minutes: Minutes) -> list[int]:
        """The batches that each learner gets.

        In step, none gets further ahead than the prefetch depth, so their batches pool to the table's
        distribution. The limiter then counts whole steps, or one learner could use up another's share.
        """
        learners, table = minutes.learners, self._table
        rows = self._spec.may_sample(int(minutes.total.inserted)) if minutes.total.mass > 0 else 0
        rows = max(rows - self.sampled_before, 0)
        if table.independent:
            spare = max(rows // table.batch_size - sum(learners.delivered), 0)
            return self._in_turn(learners.credit, 0 if minutes.stopping else spare)
        if minutes.stopping and self.last_batch is None:
            self.last_batch = max(learners.delivered)  # Any batch that has landed may have been taken.
        limit = (
            max(min(learners.asked), table.grain.prefetch, 1) if self.last_batch is None else self.last_batch
        )
        limit = min(limit, rows // self._step_rows)
        return [  # without min and max, which would take most of a large job's round
            credit if credit + done <= limit else limit - done if done < limit else 0
            for credit, done in zip(learners.credit, learners.delivered, strict=True)
        ]

    def _draw(self, minutes: Minutes, served: Sequence[bool]) -> Int64s:
        """A step is planned for all learners, so that one's mix of shards is the same whatever others do."""
        if len(self._capacities) == 1:
            return self._lone_step
        masses, random = minutes.shards.mass, self.random.random
        if not self._table.independent:
            return quotas.match(
                quotas.shares(masses, self._step_rows, random()), self._batches, self._homes, self._routes
            )
        # Each learner goes round the shards from its own, so that no shard is asked by all at once.
        parts, home = [], np.zeros(1, np.int64)
        for learner in np.flatnonzero(served):
            supply = np.roll(quotas.shares(masses, self._table.batch_size, random()), -self._homes[learner])
            parts.append(quotas.match(supply, self._batches[:1], home) + np.array([0, learner, 0, 0]))
        pieces = np.concatenate(parts)
        pieces = pieces[np.argsort(pieces[:, SOURCE], kind="stable")]
        pieces[:, SOURCE] = (pieces[:, SOURCE] + self._homes[pieces[:, TAKER]]) % len(masses)
        return pieces

    def _admit(self, minutes: Minutes, batches: int) -> Int64s:
        shards, total, offered = minutes.shards, minutes.total, minutes.shards.offered.astype(np.int64)
        if self._spec.pace and not minutes.signalled:
            sampled = (
                self.sampled_before + (sum(minutes.learners.delivered) + batches) * self._table.batch_size
            )
            room = self._spec.may_write(int(total.inserted), sampled, total.mass)
            offered = quotas.ration(offered, room, int(self.random.integers(len(offered))))
        if len(offered) == 1:
            return np.array([[0, 0, 0, offered[0]]]) if offered[0] else NO_PIECES
        if not offered.any():
            return NO_PIECES
        if self._spec.view:
            return self._streams.deal(offered, shards.filled, shards.context)
        return quotas.deal(
            offered, shards.filled.astype(np.int64), self._capacities, self._table.grain.segment_rows
        )


class QueueDispatcher(Dispatcher):
    def __init__(self, table: TablePlan, homes: Int64s, seed: np.random.SeedSequence) -> None:
        super().__init__(table, homes, seed)
        self.order = quotas.QueueOrder()
        self._is_resynchronizing = False

    def clear(self) -> None:
        self.order = quotas.QueueOrder()
        self._is_resynchronizing = not self._table.independent

    def _serve(self, minutes: Minutes) -> Orders:
        size, steps = self.order.size, [] if minutes.stopping else self._steps(minutes)
        removed, room = size - self.order.size, self._capacities - minutes.shards.size.astype(np.int64)
        for step in steps:
            if step.pieces is not None:
                np.add.at(room, step.pieces[:, SOURCE], step.pieces[:, COUNT])
        self.order.push(admitted := self._enqueue(minutes, room))
        return Orders(steps=steps, removed=removed, admitted=admitted)

    def _steps(self, minutes: Minutes) -> list[Step]:
        table, learners, order = self._table, minutes.learners, self.order
        credit = learners.credit if self._spec.max_staleness is None else learners.waiting
        rows = order.size if minutes.total.inserted >= self._spec.min_size else 0
        if self._is_resynchronizing:
            if not all(learners.waiting) or min(learners.taken) < max(learners.taken):
                return self._plan_catch_up(minutes, rows)
            self._is_resynchronizing = False
        if table.independent:
            served = self._in_turn(learners.waiting, rows // table.batch_size)
            steps = (
                [Step(order.pop([table.batch_size * one for one in served]), served)] if any(served) else []
            )
        else:
            demand = [table.batch_size] * len(credit)
            steps = [
                Step(order.pop(demand), self._everyone) for _ in range(min(*credit, rows // self._step_rows))
            ]
        if steps or not self._has_run_dry(minutes):
            return steps
        if not order.size:
            return [Step(None, learners.waiting)]
        if table.independent:
            rest = quotas.ration(table.batch_size * np.array(learners.waiting), order.size, 0).tolist()
            return [Step(order.pop(rest), [count > 0 for count in rest])]
        rest = quotas.evenly(min(order.size, self._step_rows), len(credit)).tolist()
        return [Step(order.pop(rest), learners.waiting)]

    def _plan_catch_up(self, minutes: Minutes, row_count: int) -> list[Step]:
        """After `clear`, serve the learners that had taken fewer batches than others."""
        learners, batch_size = minutes.learners, self._table.batch_size
        max_taken = max(learners.taken)
        is_behind = np.array(learners.waiting, bool) & (np.array(learners.taken) < max_taken)
        if not is_behind.any():
            return []
        # The learners that are ahead may be in a collective, so they need not be waiting here.
        is_exhausted = not (minutes.actors or minutes.total.offered) and np.all(
            learners.blocked, where=is_behind
        )
        if row_count < batch_size * is_behind.sum() and not is_exhausted:
            return []
        demand = quotas.ration(np.where(is_behind, batch_size, 0), self.order.size, 0)
        return [Step(self.order.pop(demand.tolist()), is_behind.tolist())]


class EpochDispatcher(Dispatcher):
    """Every shard gives each minibatch its share of the rows that it has left in this epoch."""

    def __init__(self, table: TablePlan, homes: Int64s, seed: np.random.SeedSequence) -> None:
        super().__init__(table, homes, seed)
        self._left = self._capacities * 0  # in this epoch
        self._epochs_left = 0
        self._is_clear_pending = False  # whether a learner may still be in a generation that was cleared
        self._final_minibatch_count: int | None = None  # of that generation

    def clear(self) -> None:
        if self.is_open:
            self.generation += 1
            self.is_open = False
        self._is_clear_pending = True
        self._final_minibatch_count = None

    def _end_cleared_generation(self, learners: LearnerRecord) -> list[Step]:
        """End it after the same minibatch for all learners. Those that are behind get empty ones."""
        is_inside = np.array(learners.generation) < self.generation
        self._is_clear_pending = bool(is_inside.any())
        taken = np.array(learners.taken)
        if self._final_minibatch_count is None:
            self._final_minibatch_count = int(taken.max(where=is_inside, initial=0))
        is_waiting = is_inside & np.array(learners.waiting, bool)
        is_behind = taken < self._final_minibatch_count
        steps = [
            Step(NO_PIECES, (is_waiting & is_behind).tolist()),
            Step(None, (is_waiting & ~is_behind).tolist()),
        ]
        return [step for step in steps if any(step.served)]

    def _may_expire(self) -> bool:
        return not self.is_open

    def _serve(self, minutes: Minutes) -> Orders:
        learners = minutes.learners
        reading = [generation <= self.generation for generation in learners.generation]
        if minutes.stopping:
            return Orders()
        if self._is_clear_pending and (steps := self._end_cleared_generation(learners)):
            return Orders(steps=steps, generation=self.generation - 1)
        if not self.is_open:
            if minutes.total.size < self._spec.capacity:
                steps = [Step(None, learners.waiting)] if self._has_run_dry(minutes) else []
                room = self._capacities - minutes.shards.size.astype(np.int64)
                return Orders(steps=steps, admitted=self._enqueue(minutes, room))
            if not all(learners.waiting) or min(learners.generation) < self.generation:
                return Orders()
            self._left, self._epochs_left, self.is_open = self._capacities * 0, self._spec.epochs, True
        credit = min(
            (credit for credit, reads in zip(learners.credit, reading, strict=True) if reads), default=0
        )
        steps = []
        while len(steps) < credit and (self._epochs_left or self._left.any()):
            steps.append(Step(self._minibatch(), reading))
        if any(reading) and (self._epochs_left or self._left.any()):
            return Orders(steps=steps)
        self.generation, self.is_open = self.generation + 1, False
        return Orders(steps=steps, removed=self._spec.capacity, clear=True)

    def _minibatch(self) -> Int64s:
        if not self._left.any():
            self._left, self._epochs_left = self._capacities.copy(), self._epochs_left - 1
        rows = min(self._step_rows, int(self._left.sum()))
        supply = quotas.whole_shares(self._left, rows, int(self.random.integers(self._left.sum())))
        self._left -= supply
        return quotas.match(supply, quotas.evenly(rows, len(self._homes)), self._homes, self._routes)


def make_dispatcher(table: TablePlan, homes: Int64s, seed: np.random.SeedSequence) -> Dispatcher:
    kind = (
        EpochDispatcher if table.spec.epochs else QueueDispatcher if table.spec.is_queue else ReplayDispatcher
    )
    return kind(table, homes, seed)
