"""The memory that a job's rows may take on each node, and what to say when that is too little."""

import math
from collections import Counter
from collections.abc import Sequence

from conduit_hpc.planning.grain import spare_rows
from conduit_hpc.planning.job import Job, JobError
from conduit_hpc.planning.plan import Plan, TablePlan
from conduit_hpc.table.outputs import column_offsets
from conduit_hpc.table.shards import left_by, metadata_size
from conduit_hpc.transport.channel import Lane
from conduit_hpc.units import readable_size

HOST_SHARE = 0.9  # of a node's free memory; the rest is for the ranks to grow into
CONTEXT_BYTES = 1 << 30  # what an owner's process takes of a GPU

Place = tuple[int, int | None]  # a node, and one of its GPUs or None for its host memory


def budgets(job: Job, plan: Plan) -> dict[Place, int]:
    """What is free, less the models' reserve and the buffers that rows travel through."""
    owners, placement = plan.all("owner"), job.placement
    buffers: Counter[Place] = Counter()
    lanes = {role: plan.lanes(seats[0]) for role in ("learner", "actor") if (seats := plan.all(role))}
    channels = {role: sum(sum(Lane.sizes(lane)) for lane in its) for role, its in lanes.items()}
    cells = sum((table.grain.cells + 1) * table.grain.cell_size for table in plan.tables) * (len(owners) > 1)
    slots = sum(t.grain.slots * column_offsets(t.delivered.schema, t.batch_size)[-1] for t in plan.tables)
    spare = sum(
        spare_rows(t.spec, t.grain, t.spec.capacity, t.learners) * t.schema.record_size for t in plan.tables
    ) // len(plan.all("learner"))
    for seat in plan.seats:
        if seat.role == "learner":
            buffers[seat.node, owners[seat.owner].gpu] += spare
        buffers[seat.node, None] += cells if seat.role == "owner" else channels[seat.role]
        if seat.role == "owner" and seat.gpu is not None:
            buffers[seat.node, seat.gpu] += CONTEXT_BYTES + cells * plan.device_transfers
        if seat.role == "learner" and plan.learners_on_device:
            buffers[seat.node, owners[seat.owner].gpu] += slots

    with_models = {(seat.node, seat.gpu) for seat in plan.seats if seat.role != "owner"}
    left: dict[Place, int] = {}
    for n, node in enumerate(plan.nodes):
        for gpu, free in [(None, int(node.host_memory * HOST_SHARE)), *enumerate(node.gpu_memory)]:
            if buffers[n, gpu] > free:
                table = max(plan.tables, key=lambda table: table.batch_bytes)
                raise JobError(
                    f"tables.{table.name}.batch_size: batches on their way need "
                    f"{readable_size(buffers[n, gpu])} of {_name(plan, (n, gpu))}, "
                    f"and {readable_size(free)} is free"
                )
            free = left_by(placement.reserve, free) if gpu is not None and (n, gpu) in with_models else free
            left[n, gpu] = max(free - buffers[n, gpu], 0)
        if placement.host_memory is not None:
            left[n, None] = min(left[n, None], placement.host_memory)
    return left


def _name(plan: Plan, place: Place) -> str:
    return f"{'host memory' if place[1] is None else f'GPU {place[1]}'} on {plan.nodes[place[0]].name}"


def usage(plan: Plan) -> Counter[Place]:
    used: Counter[Place] = Counter()
    for table in plan.tables:
        size, metadata = table.schema.record_size, metadata_size(table.spec, table.schema)
        for owner, rows, first in zip(plan.all("owner"), table.capacities, table.device_rows, strict=True):
            used[owner.node, owner.gpu if table.on_device else None] += first * size
            used[owner.node, None] += (rows - first) * size + rows * metadata
    return used


def _advice(tables: Sequence[TablePlan], share: float) -> tuple[str, str]:
    """The key of the largest table, and what would fit if all must shrink to this share."""
    table = max(tables, key=lambda table: table.spec.capacity * table.schema.record_size)
    others = ", with the other tables cut alike," * (len(tables) > 1)
    return (
        f"tables.{table.name}.capacity",
        f"A capacity of {int(table.spec.capacity * share * 0.999):,}{others} would fit",
    )


def check_totals(plan: Plan, left: dict[Place, int]) -> None:
    """Refuses tables that no placement could hold."""
    held = {(owner.node, owner.gpu) for owner in plan.all("owner") if owner.gpu is not None}
    host = sum(size for (_, gpu), size in left.items() if gpu is None)
    payload = {
        on: sum(t.spec.capacity * t.schema.record_size for t in plan.tables if t.on_device == on)
        for on in (False, True)
    }
    for_host = payload[False] + sum(t.spec.capacity * metadata_size(t.spec, t.schema) for t in plan.tables)
    limits = [(for_host, host, "host memory")]
    if payload[True]:
        limits.append(
            (for_host + payload[True], host + sum(left[place] for place in held), "GPU and host memory")
        )
    needed, free, what = min(limits, key=lambda limit: limit[1] / limit[0])
    if needed > free:
        key, advice = _advice(plan.tables, free / needed)
        nodes = f", and so would {math.ceil(len(plan.nodes) * needed / free):,} such nodes" if free else ""
        raise JobError(
            f"{key}: the tables need {readable_size(needed)} of {what}, which is "
            f"{readable_size(needed - free)} more than the {readable_size(free)} free for them. "
            f"{advice}{nodes}"
        )


def check_each(plan: Plan, left: dict[Place, int]) -> None:
    used = usage(plan)
    if used and used[place := max(used, key=lambda place: used[place] / (left[place] + 1))] > left[place]:
        key, advice = _advice(plan.tables, left[place] / used[place])
        raise JobError(
            f"{key}: the tables need {readable_size(used[place])} of {_name(plan, place)}, which is "
            f"{readable_size(used[place] - left[place])} more than is free for them. {advice}"
        )
