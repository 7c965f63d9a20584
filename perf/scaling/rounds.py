"""The owners' real round planner, run on the records that a job in its steady state would have."""

import time
import tracemalloc
from statistics import median

import numpy as np

from conduit_hpc.plane import quotas
from conduit_hpc.plane.dispatcher import Orders, make_dispatcher
from conduit_hpc.plane.minutes import Agenda, LearnerRecord, ShardRecord
from conduit_hpc.planning.plan import Plan
from perf.scaling.workload import priorities


class Planner:
    def __init__(self, plan: Plan, steps: int, offered: int = 0) -> None:
        """Every learner asks for `steps` batches of the first table, and every owner offers so many rows."""
        table, self.homes = plan.tables[0], np.array([seat.owner for seat in plan.all("learner")])
        self._agenda = Agenda(self.homes)
        self._dispatcher = make_dispatcher(table, self.homes, np.random.SeedSequence(0))
        learner, records = LearnerRecord(credit=steps, asked=steps), []
        for rows, priority in zip(table.capacities, priorities(len(table.capacities)), strict=True):
            shard = dict.fromkeys(ShardRecord._fields, 0) | dict.fromkeys(
                ["size", "inserted", "filled"], rows
            )
            shard |= {"offered": offered, "mass": rows * priority}
            records.append([*shard.values(), *learner * len(self.homes[:8])][: self._agenda.width])
        self.records = np.array(records)

    def round(self, owner: int = 0) -> tuple[Orders, int]:
        """The orders, and the number of pieces that concern this owner."""
        orders = self._dispatcher.decide(self._agenda.read(self.records, 1, False, False))
        return orders, sum(len(quotas.concerning(step.pieces, self.homes, owner)) for step in orders.steps)

    def seconds(self, repeats: int = 200) -> list[float]:
        """The median of each of five turns."""

        def once() -> float:
            start = time.perf_counter()
            self.round()
            return time.perf_counter() - start

        return [median(once() for _ in range(repeats // 5)) for _ in range(5)]

    def peak_bytes(self) -> int:
        tracemalloc.start()
        self.round()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak + self.records.nbytes

    def most_pieces(self) -> int:
        """Of any owner in one step."""
        (pieces, _), *_ = self.round()[0].steps
        return int(np.bincount([*pieces[:, quotas.SOURCE], *self.homes[pieces[:, quotas.TAKER]]]).max())
