"""The traffic of all of a job's tables: where their rows should lie, and how long a step then takes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from conduit_hpc.memory.base import Floats
from conduit_hpc.planning.budgets import Place
from conduit_hpc.planning.flows import DEVICE, HOST, Flows
from conduit_hpc.planning.groups import Group, group_nodes
from conduit_hpc.planning.plan import Plan, Routes, TablePlan
from conduit_hpc.planning.program import Program, Resource
from conduit_hpc.table.shards import metadata_size


class Forecast(NamedTuple):
    """For one step, in which every learner takes a batch of every table."""

    seconds: float
    bottleneck: str
    loads: dict[Resource, float]  # seconds


class Solution(NamedTuple):
    shares: list[Floats]  # for each table, of its rows, by owner and tier
    routes: list[Routes]
    forecast: Forecast


class Traffic:
    def __init__(self, plan: Plan, weighed: Sequence[bool] | None = None) -> None:
        """The traffic of tables that are not `weighed` costs nothing."""
        self._plan, self._program, self._groups = plan, Program(), group_nodes(plan)
        weights = zip(plan.tables, weighed or [True] * len(plan.tables), strict=True)
        self._tables = [
            (table, Flows(self._program, plan, self._groups, table, weight)) for table, weight in weights
        ]

    def limit(self, left: Mapping[Place, int]) -> None:
        """Keeps the rows within these budgets, with a row to spare in each place for rounding."""
        needs: defaultdict[tuple[Group, int | None], dict[int, float]] = defaultdict(dict)
        spare: defaultdict[tuple[Group, int | None], int] = defaultdict(int)
        for table, flows in self._tables:
            for (group, owner, tier), rows in flows.held.items():
                payload = group, group.gpus[owner] if tier == DEVICE else None
                sizes = [
                    (payload, table.schema.record_size),
                    ((group, None), metadata_size(table.spec, table.schema)),
                ]
                for place, size in sizes:
                    needs[place][rows] = (
                        needs[place].get(rows, 0) + size * table.spec.capacity / table.learners
                    )
                    spare[place] += size
        for (group, gpu), terms in needs.items():
            budget = max(min(left[n, gpu] for n in group.nodes) * (1 - 1e-6) - spare[group, gpu], 0)
            scale = max(terms.values())
            self._program.at_most({rows: size / scale for rows, size in terms.items()}, budget / scale)

    def pin(self, index: int, shares: Floats) -> None:
        """Fixes a table's shares, by owner and tier. Nodes that are alike get their mean."""
        table, flows = self._tables[index]
        for (group, owner, tier), rows in flows.held.items():
            tiers = [tier] if (group, owner, DEVICE) in flows.held else [DEVICE, HOST]
            share = shares[group.everywhere(owner)][:, tiers].sum(1).mean()
            self._program.equal({rows: 1}, table.learners * share)

    def solve(self) -> Solution | None:
        if (values := self._program.solve()) is None:
            return None
        shares = [np.zeros((len(self._plan.all("owner")), 2)) for _ in self._tables]
        for its, (table, flows) in zip(shares, self._tables, strict=True):
            for (group, owner, tier), rows in flows.held.items():
                its[group.everywhere(owner), tier] = values[rows] / table.learners
        return Solution(
            shares, [self._routes(*both, values) for both in self._tables], self._forecast(values)
        )

    def _routes(self, table: TablePlan, flows: Flows, values: Floats) -> Routes:
        learners = defaultdict(list)
        for seat in self._plan.all("learner"):
            learners[seat.owner].append(seat.index)
        return tuple(
            (owner, learner, int(np.ceil(values[flow] * table.batch_size / group.learners[taker])))
            for group, source, taker, flow in flows.near
            if values[flow]
            for owner, home in zip(group.everywhere(source), group.everywhere(taker), strict=True)
            for learner in learners[home]
        )

    def _forecast(self, values: Floats) -> Forecast:
        causes = self._program.causes(values)
        loads = {resource: sum(its.values()) for resource, its in causes.items()}
        worst = max(loads, key=loads.__getitem__)
        waits = [
            seconds for _, flows in self._tables for flow, seconds in flows.latencies.items() if values[flow]
        ]
        bottleneck = (
            f"{max(causes[worst], key=causes[worst].__getitem__)} on {self._plan.nodes[worst[0]].name}"
        )
        return Forecast(loads[worst] + max(waits, default=0), bottleneck, loads)
