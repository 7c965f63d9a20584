"""From a job and its nodes to a plan: who sits where, by which paths rows travel, and where they lie."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.planning import budgets, seating, tables
from conduit_hpc.planning.fabric import Nodes
from conduit_hpc.planning.grain import choose_grain, fit_segments
from conduit_hpc.planning.job import Job, JobError
from conduit_hpc.planning.plan import Paths, Plan, Role, Routes, Seat, TablePlan
from conduit_hpc.planning.routing import choose_paths

if TYPE_CHECKING:
    from conduit_hpc.planning.traffic import Forecast, Solution

WORTHWHILE = 0.98  # A later seating has to take less than this share of the time of an earlier one.

OnRank = Callable[[int, Callable[[], Any]], Any]  # runs a function on one rank, for all


class Choice(NamedTuple):
    seats: tuple[Seat, ...]
    paths: Paths
    rows: list[Int64s]  # for each table, by owner and tier
    routes: list[Routes]
    seconds: float

    def plan(self, unplaced: Sequence[TablePlan], nodes: Nodes) -> Plan:
        placed = []
        for table, rows, routes in zip(unplaced, self.rows, self.routes, strict=True):
            capacities, fast = tuple(rows.sum(1).tolist()), tuple(rows[:, 0].tolist())
            grain = fit_segments(table.grain, table.spec, capacities)
            placed.append(replace(table, grain=grain, capacities=capacities, device_rows=fast, routes=routes))
        return Plan(seating.attach_actors(self.seats, placed), tuple(placed), nodes, self.paths)


def place(job: Job, nodes: Nodes, on_rank: OnRank = lambda _, action: action()) -> Plan:
    """Raises JobError if the job cannot run on these nodes."""
    learners_on_device = seating.uses_gpu("learners", job.learners.device, nodes)
    on_device = {
        name: learners_on_device
        if table.device == "auto"
        else seating.uses_gpu(f"tables.{name}", table.device, nodes)
        for name, table in job.tables.items()
    }
    on_gpu: dict[Role, bool] = {
        "owner": learners_on_device or any(on_device.values()),
        "learner": learners_on_device,
        "actor": job.actors.count > 0 and seating.uses_gpu("actors", job.actors.device, nodes),
    }
    seatings = list(seating.seatings(job, nodes, on_gpu))
    memory = (
        min(node.host_memory for node in nodes)
        // -(-job.learners.count // len(nodes))
        // max(len(job.tables), 1)
    )
    unplaced = tuple(_table(job, name, on_device[name], seatings[0], memory, on_rank) for name in job.tables)
    # One rank solves, since solvers on unlike processors need not round alike.
    return on_rank(0, partial(_choose, job, nodes, seatings, unplaced)).plan(unplaced, nodes)


def forecast(plan: Plan) -> "Forecast":
    from conduit_hpc.planning.traffic import Forecast, Traffic  # SciPy is slow to load.

    if not plan.tables:
        return Forecast(0, "not modelled for keyed tables", {})
    traffic = Traffic(plan)
    for index, table in enumerate(plan.tables):
        rows = np.column_stack([table.device_rows, np.subtract(table.capacities, table.device_rows)])
        traffic.pin(index, rows / table.spec.capacity)
    solution = traffic.solve()
    assert solution
    return solution.forecast


def _table(
    job: Job, name: str, on_device: bool, seats: Sequence[Seat], memory: int, on_rank: OnRank
) -> TablePlan:
    settings, learners, owners = job.tables[name], job.learners, sum(seat.role == "owner" for seat in seats)
    spec, schema, recipe = tables.resolve(name, settings, learners, owners)
    # A transform is tried on a learner, which leaves the state of the owners' copies alone.
    rank, learner = next((rank, seat) for rank, seat in enumerate(seats) if seat.role == "learner")
    device = "cuda" if on_device and learner.gpu is None else learner.device
    trial = partial(tables.try_finishing, name, recipe, settings.batch_size)
    return TablePlan(
        *(
            name,
            spec,
            schema,
            recipe,
            on_rank(rank, partial(trial, device)) if spec.transform else trial("cpu"),
            settings.batch_size,
        ),
        *(learners.count, learners.independent and learners.count > 1, on_device),
        choose_grain(job, spec, schema, recipe, owners, learner.gpu is not None, memory),
    )


def _choose(
    job: Job, nodes: Nodes, seatings: Sequence[tuple[Seat, ...]], unplaced: tuple[TablePlan, ...]
) -> Choice:
    """The fastest seating that fits."""
    choices: list[Choice] = []
    refusals = []
    for seats in seatings if job.placement.rows == "auto" else seatings[:1]:
        try:
            choice = _try_seating(job, nodes, seats, unplaced)
        except JobError as error:
            refusals.append(error)
        else:
            if not choices or choice.seconds < WORTHWHILE * choices[-1].seconds:
                choices.append(choice)
    if not choices:
        raise refusals[0]
    return choices[-1]


def _try_seating(job: Job, nodes: Nodes, seats: tuple[Seat, ...], unplaced: tuple[TablePlan, ...]) -> Choice:
    size = max((table.batch_bytes for table in unplaced), default=0)
    paths = choose_paths(nodes, seats, job.placement.path, size)
    if not unplaced:
        return Choice(seats, paths, [], [], 0)
    plan = Plan(seats, unplaced, nodes, paths)
    left = budgets.budgets(job, plan)
    budgets.check_totals(plan, left)
    shares, routes, seconds = _share_out(job, plan, left)
    choice = Choice(seats, paths, list(map(_rows, unplaced, shares)), routes, seconds)
    budgets.check_each(choice.plan(unplaced, nodes), left)
    return choice


def _share_out(
    job: Job, plan: Plan, left: dict[budgets.Place, int]
) -> tuple[list[Floats], list[Routes], float]:
    """Each table's shares by owner and tier, its routes, and the time of a step."""
    owners = plan.all("owner")
    pinned = {
        index: _pinned(job, table, owners)
        for index, table in enumerate(plan.tables)
        if job.tables[table.name].split
    }
    if job.placement.rows == "even" or (len(owners) == 1 and owners[0].gpu is None):
        return _evenly(plan, left, pinned), [()] * len(plan.tables), 0

    from conduit_hpc.planning.traffic import Traffic

    def solve(weighed: list[bool] | None) -> "Solution | None":
        traffic = Traffic(plan, weighed)
        traffic.limit(left)
        for index, shares in pinned.items():
            traffic.pin(index, shares)
        return traffic.solve()

    # Every row of a queue is read, and soon, so queues choose their memory first.
    is_queue = [table.spec.is_queue for table in plan.tables]
    if any(is_queue) and not all(is_queue) and (first := solve(is_queue)):
        pinned = {index: shares for index, shares in enumerate(first.shares) if is_queue[index]} | pinned
    if not (solution := solve(None)):  # The check that follows says what is short.
        return _evenly(plan, left, pinned), [()] * len(plan.tables), np.inf
    shares = [pinned.get(index, its) for index, its in enumerate(solution.shares)]
    return shares, solution.routes, solution.forecast.seconds


def _pinned(job: Job, table: TablePlan, owners: Sequence[Seat]) -> Floats:
    weights = np.array(job.tables[table.name].split, float)
    if len(weights) != len(owners) or not weights.any():
        raise JobError(
            f"tables.{table.name}.split needs a pair of weights, not all 0, for each of {len(owners)} owners"
        )
    return weights / weights.sum()


def _evenly(plan: Plan, left: dict[budgets.Place, int], pinned: dict[int, Floats]) -> list[Floats]:
    """Equal shards, each on its GPU as far as that has room."""
    owners, left, shares = plan.all("owner"), dict(left), dict(pinned)
    for index, table in sorted(enumerate(plan.tables), key=lambda entry: not entry[1].spec.is_queue):
        if index not in shares:
            capacity, size, rows = table.spec.capacity, table.schema.record_size, np.zeros((len(owners), 2))
            for owner in owners:
                its = (capacity + len(owners) - 1 - owner.index) // len(owners)
                fast = (
                    min(left[owner.node, owner.gpu] // size, its)
                    if table.on_device and owner.gpu is not None
                    else 0
                )
                rows[owner.index] = fast, its - fast
                left[owner.node, owner.gpu] -= fast * size
            shares[index] = rows / capacity
    return [shares[index] for index in range(len(plan.tables))]


def _rows(table: TablePlan, shares: Floats) -> Int64s:
    """Whole rows, each within one of its share."""
    edges = np.cumsum(shares)
    return np.diff(np.rint(edges / edges[-1] * table.spec.capacity).astype(np.int64), prepend=0).reshape(
        -1, 2
    )
