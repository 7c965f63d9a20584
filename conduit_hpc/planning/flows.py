"""One table's traffic in one step, as variables of a linear program.

A variable counts batches, on each node of its group. It loads every link that it crosses, and the owners
that it keeps busy, each of which moves one block at a time.
"""

from collections import defaultdict
from collections.abc import Sequence

from conduit_hpc.planning.costs import latency_of, samples_per_insert
from conduit_hpc.planning.groups import Group
from conduit_hpc.planning.plan import Plan, TablePlan
from conduit_hpc.planning.program import Program
from conduit_hpc.planning.routing import Hop
from conduit_hpc.table.rules import Fifo

DEVICE, HOST = range(2)  # the tiers


class Flows:
    def __init__(
        self, program: Program, plan: Plan, groups: Sequence[Group], table: TablePlan, weight: float
    ) -> None:
        self._program, self._plan, self._groups, self._table = program, plan, groups, table
        self._weight, self._size = weight, weight * table.batch_bytes
        self.held: dict[tuple[Group, int, int], int] = {}  # by group, owner and tier
        self.near: list[tuple[Group, int, int, int]] = []  # group, source, taker, variable
        self.latencies: dict[int, float] = {}
        self._intake: defaultdict[tuple[Group, int], dict[int, float]] = defaultdict(dict)
        self._crossing: defaultdict[tuple[Group, Group], dict[int, float]] = defaultdict(dict)
        for group in groups:
            for owner, gpu in enumerate(group.gpus):
                for tier in (DEVICE, HOST) if table.on_device and gpu is not None else (HOST,):
                    self._supply(group, owner, tier)
        for source, group in self._crossing:
            self._receive(source, group)
        for (group, taker), terms in self._intake.items():
            program.equal(terms, group.learners[taker])
        if len(plan.nodes) > 1:
            self._ingest()

    def _supply(self, group: Group, owner: int, tier: int) -> None:
        """What a place holds is what it gives to its own learners, to its node's, and to the network."""
        program, table, router = self._program, self._table, group.router
        self.held[group, owner, tier] = rows = program.variable()
        mover = group.end(owner, table.on_device or self._plan.learners_on_device)
        home, cell = mover if tier == DEVICE else "host", mover if router.is_direct else "host"
        to_cell, outflows = router.gather(home, mover, cell), {rows: -1.0}

        def outflow(learners: int, gather: Sequence[Hop]) -> int:
            outflows[flow := program.variable()] = 1
            self._move(flow, group, owner, gather)
            if table.independent or isinstance(table.spec.sampler, Fifo):  # Every learner reads every shard.
                program.equal({flow: 1, rows: -learners / table.learners}, 0)
            return flow

        for taker, learners in group.learners.items():
            if taker == owner:
                landing = group.end(owner, self._plan.learners_on_device)
                self._intake[group, taker][outflow(learners, router.gather(home, mover, landing))] = 1
                continue
            flow = outflow(learners, to_cell)
            self._occupy(flow, group, taker, to_cell)  # It waits for the gather too.
            self._arrive(flow, group, taker, router.within(cell, group.end(taker, router.is_direct)))
            self.near.append((group, owner, taker, flow))
        for other in self._groups:
            if learners := other.learners.total() * (len(other.nodes) - (other is group)):
                flow = outflow(learners, to_cell)
                self._cross(flow, group, [router.send(group.nics[owner])], self._size)
                self._crossing[group, other][flow] = len(group.nodes)
        program.equal(outflows, 0)

    def _receive(self, source: Group, group: Group) -> None:
        terms, name = self._crossing[source, group], self._plan.nodes[source.nodes[0]].name
        leaving = source.router.send(0)._replace(source=name)
        for taker in group.learners:
            terms[flow := self._program.variable()] = -len(group.nodes)
            self._arrive(flow, group, taker, [group.router.receive(group.nics[taker])], [leaving])
        self._program.equal(terms, 0)

    def _arrive(
        self, flow: int, group: Group, taker: int, route: Sequence[Hop], before: Sequence[Hop] = ()
    ) -> None:
        self._cross(flow, group, route, self._size)
        self._occupy(flow, group, taker, [*before, *route])
        self.latencies[flow] = latency_of(route)
        if self._plan.learners_on_device and not group.router.is_direct:
            landing = group.end(taker, True)
            self._move(flow, group, taker, group.router.gather("host", landing, landing))
        self._intake[group, taker][flow] = 1

    def _ingest(self) -> None:
        """New rows cross the network where a node holds more or fewer than its writers make."""
        program, table = self._program, self._table
        row = (table.schema.record_size + table.schema.row_size) / 2
        size = self._weight * table.batch_size * row / samples_per_insert(table.spec)
        writers = sum(group.writers * len(group.nodes) for group in self._groups)
        for group in self._groups:
            sent, received, nics = program.variable(), program.variable(), set(group.nics)
            stored = {rows: 1.0 for (its, _, _), rows in self.held.items() if its is group}
            program.equal(stored | {sent: 1, received: -1}, table.learners * group.writers / writers)
            self._cross(sent, group, [group.router.send(nic) for nic in nics], size / len(nics))
            self._cross(received, group, [group.router.receive(nic) for nic in nics], size / len(nics))

    def _move(self, flow: int, group: Group, owner: int, route: Sequence[Hop]) -> None:
        self._cross(flow, group, route, self._size)
        self._occupy(flow, group, owner, route)

    def _cross(self, flow: int, group: Group, route: Sequence[Hop], size: float) -> None:
        for hop in route:
            self._program.load((group.nodes[0], hop.name), flow, size / hop.rate.bandwidth, hop.name)

    def _occupy(self, flow: int, group: Group, owner: int, route: Sequence[Hop]) -> None:
        slowest, name = min(route, key=lambda hop: hop.rate.bandwidth), f"owner {group.everywhere(owner)[0]}"
        cause = f"{slowest.name}, for {name}"
        self._program.load((group.nodes[0], name), flow, self._size / slowest.rate.bandwidth, cause)
