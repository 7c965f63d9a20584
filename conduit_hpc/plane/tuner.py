"""Measures one table's costs and its clients' pace on one owner, and has the scheduler choose again."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from conduit_hpc.observe.meter import Meter
from conduit_hpc.observe.tally import Tally
from conduit_hpc.plane.ingestion import Ingestion
from conduit_hpc.plane.runway import Runway
from conduit_hpc.planning import costs
from conduit_hpc.planning.costs import Stage
from conduit_hpc.planning.plan import Plan, Seat, TablePlan
from conduit_hpc.planning.scheduler import Pace, rest_between_rounds, schedule_delivery, schedule_ingestion
from conduit_hpc.transport.channel import Lane

# It looks again after this many batches and seconds, or after fewer batches and more seconds.
QUICK, SLOW = (48, 0.05), (4, 1.0)
FIRST_STEP = 0.01  # seconds, until one is measured


class Reading(NamedTuple):
    """Running totals. Those of learners are for one of them, on average."""

    time: float
    batches: int
    rows: int
    writes: int
    sampling: float  # a learner's seconds on this table
    total_sampling: float  # and on all tables
    learner_cpu: float
    other_cpu: float  # all other clients'
    delivering: float
    delivering_link: float
    ingesting: float
    ingesting_link: float


def _measured(before: Stage, seconds: float, link_seconds: float, count: int) -> Stage:
    """The cost of a copy rises by steps, since memory that is new is many times slower, once."""
    return Stage(min((seconds - link_seconds) / count, 1.5 * before.copy + costs.PIECE), link_seconds / count)


class Tuner:
    def __init__(
        self,
        plan: Plan,
        table: TablePlan,
        owner: Seat,
        runways: Mapping[int, Runway],
        ingestion: Ingestion,
        tally: Tally,
        meters: Mapping[Seat, Meter],
        lanes: Sequence[Lane],
        cores: float,
    ) -> None:
        """`cores` are this owner's and its clients' share of the node's."""
        self._grain, self._runways, self._ingestion, self._tally = (
            table.grain,
            runways.values(),
            ingestion,
            tally,
        )
        self._meters, self._cores = meters.values(), cores
        self._lanes = lanes
        self._learners = [meter for seat, meter in meters.items() if seat.role == "learner"]
        self._costs = costs.predicted(plan, table, owner)
        self.delivering = schedule_delivery(self._grain, self._costs, Pace(FIRST_STEP))
        self.ingesting = schedule_ingestion(self._grain, self._costs, Pace(FIRST_STEP))
        self.changes, self._step = 0, FIRST_STEP
        self.rest, self._spare_cores, self._most_threads = 0.0, cores, torch.get_num_threads()
        self._last = self._read()
        self._publish()

    def look(self) -> None:
        seconds = time.monotonic() - self._last.time
        if seconds < QUICK[1]:
            return
        steps = (sum(runway.filled for runway in self._runways) - self._last.batches) / max(
            len(self._runways), 1
        )
        if steps < QUICK[0] and (seconds < SLOW[1] or 0 < steps < SLOW[0]):
            return
        before, reading = (self.delivering, self.ingesting), self._read()
        self._tune(Reading(*np.subtract(reading, self._last).clip(0).tolist()), steps)
        self._last = reading
        torch.set_num_threads(min(max(round(self._spare_cores), 1), self._most_threads))  # for its gathers
        if before != (self.delivering, self.ingesting):
            self.changes += 1
            self._publish()

    def summary(self) -> dict[str, Any]:
        return {
            "delivery": {"overlap": self.delivering.prefetch > 0, **self.delivering._asdict()},
            "ingestion": self.ingesting._asdict(),
            "changes": self.changes,
            "is_pinned_off": not self._grain.prefetch,
        }

    def _tune(self, since: Reading, steps: float) -> None:
        # A learner's use of cores counts while it computes, which no schedule changes.
        computing = max(since.time - since.total_sampling, 1e-3 * since.time)
        learner = since.learner_cpu / (computing if computing > since.time / 10 else since.time)
        busy = learner * len(self._learners) + since.other_cpu / since.time
        self._spare_cores = self._cores - busy
        crowding = min(max(1 - self._spare_cores, 0), 1)
        if steps:
            batch = _measured(self._costs.batch, since.delivering, since.delivering_link, since.batches)
            self._costs = self._costs._replace(batch=batch)
            # One pause, as for an evaluation, does not make a learner slow.
            step_seconds = max(since.time - since.sampling, 1e-3 * since.time) / steps
            pace = Pace(min(step_seconds, self._step), crowding * min(learner, 1))
            self._step = step_seconds
            self.delivering = schedule_delivery(self._grain, self._costs, pace, self.delivering)
            self.rest = rest_between_rounds(pace, self.delivering)
        if since.rows:
            row = _measured(self._costs.row, since.ingesting, since.ingesting_link, since.rows)
            self._costs = self._costs._replace(row=row)
            pace = Pace(since.time / since.rows, crowding, max(since.rows / max(since.writes, 1), 1))
            self.ingesting = schedule_ingestion(self._grain, self._costs, pace, self.ingesting)

    def _read(self) -> Reading:
        delivered, ingested, count = self._tally.delivered, self._tally.ingested, max(len(self._learners), 1)
        learner_cpu = sum(meter.cpu_seconds() for meter in self._learners)
        return Reading(
            time.monotonic(),
            sum(runway.filled for runway in self._runways),
            self._ingestion.rows,
            sum(lane.write_totals.item(0) for lane in self._lanes),
            sum(lane.sample_totals.item(1) for lane in self._lanes) / 1e9 / count,
            sum(meter.seconds("sample") for meter in self._learners) / count,
            learner_cpu / count,
            sum(meter.cpu_seconds() for meter in self._meters if meter not in self._learners),
            *(delivered.seconds, delivered.link_seconds, ingested.seconds, ingested.link_seconds),
        )

    def _publish(self) -> None:
        self._ingestion.follow(self.ingesting)
        for runway in self._runways:
            runway.landing.prefetch.set(self.delivering.prefetch)
            runway.landing.steps.set(self.delivering.steps)
