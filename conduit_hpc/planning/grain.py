"""Sizes the buffers that a table's rows travel through, and lists the schedules that fit in them."""

from collections.abc import Sequence
from dataclasses import replace

from conduit_hpc.memory.base import aligned
from conduit_hpc.planning.job import Job, JobError, Schedule
from conduit_hpc.planning.plan import Delivering, Grain, Ingesting
from conduit_hpc.table.outputs import column_offsets
from conduit_hpc.table.recipe import Recipe
from conduit_hpc.table.rules import Fifo, Prioritized
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.spec import TableSpec

MIB = 1 << 20
HELD_SLOTS = 2  # A learner that keeps more batches than this gets copies.
DEPTHS = (2, 3, 5, 8, 12, 16)
LEAST_ROOM, MOST_ROOM = 256 * MIB, 1024 * MIB  # for a learner's prefetched batches of one table


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))


def _deepest(spec: TableSpec) -> int:
    """Depth delays priorities, lengthens a queue, and runs ahead of a limiter or of the next push."""
    if isinstance(spec.sampler, Fifo) or (spec.max_staleness is not None and not spec.epochs):
        return 3
    return 5 if isinstance(spec.sampler, Prioritized) else 8 if spec.pace else DEPTHS[-1]


def _deliveries(job: Job, spec: TableSpec, fitting: int) -> tuple[Delivering, ...]:
    pinned = job.schedule
    overlap = pinned.overlap if pinned.delivery is None else pinned.delivery
    # A queue's row cannot be put back if it turns stale or its learner returns, so it leaves when asked for.
    on_demand = isinstance(spec.sampler, Fifo) and (
        spec.max_staleness is not None or job.learners.independent
    )
    if overlap is False or on_demand or pinned.prefetch == 0:
        return (Delivering(0, 1),)
    if pinned.prefetch is None:
        most = _clamp(fitting, DEPTHS[0], _deepest(spec))
        depths = [depth for depth in DEPTHS if depth < most] + [most]
        if pinned.steps:
            depths = [depth for depth in depths if depth >= pinned.steps] or [pinned.steps]
        elif overlap == "auto":
            depths.insert(0, 0)
    elif (pinned.steps or 1) > pinned.prefetch:
        raise JobError(f"schedule.steps: a round cannot serve more than the prefetch of {pinned.prefetch}")
    else:
        depths = [pinned.prefetch]
    return tuple(Delivering(depth, pinned.steps or max((depth + 1) // 2, 1)) for depth in depths)


def _ingestions(pinned: Schedule, most: int) -> tuple[Ingesting, ...]:
    overlap = pinned.overlap if pinned.ingestion is None else pinned.ingestion
    if overlap is False:
        return (Ingesting(False, 1),)
    if pinned.segment:
        return (Ingesting(True, min(pinned.segment, most)),)
    lengths = [Ingesting(True, 1 << power) for power in range(max(most // 4, 1).bit_length())]
    return (Ingesting(False, 1), *lengths) if overlap == "auto" else tuple(lengths)


def choose_grain(
    job: Job, spec: TableSpec, schema: Schema, recipe: Recipe, owners: int, on_device: bool, memory: int
) -> Grain:
    """`memory` is a learner's share of its node's, for this table."""
    batch_size = spec.check_batch_size(None)
    batch_bytes = max(column_offsets(recipe.schema, batch_size)[-1] + recipe.ragged_size * batch_size, 1)
    room = LEAST_ROOM if on_device else _clamp(memory // 16, LEAST_ROOM, MOST_ROOM)
    deliveries = _deliveries(job, spec, room // batch_bytes)

    row = schema.row_size
    inbox_rows = _clamp(4 * MIB // row, _clamp(32 * MIB // row, 2, 256), 16384)
    if isinstance(spec.sampler, Fifo):  # A group of up to `batch_size` rows is committed in one write.
        inbox_rows = max(inbox_rows, batch_size)
    if spec.is_queue:
        inbox_rows = min(inbox_rows, spec.capacity)
    inbox_slots = inbox_rows
    if spec.pace:  # Writers get ahead of the limiter by what their inboxes hold.
        share = spec.pace.tolerance / spec.pace.ratio / (job.actors.count or job.learners.count)
        inbox_rows = _clamp(int(share), 1, inbox_rows)
    if not spec.view:  # Only a Writer needs more slots, for a step with its final observations.
        inbox_slots = inbox_rows

    cell_size = aligned(max(batch_bytes, row, 256 << 10))
    cells = _clamp(8 * MIB // cell_size, 2, 16) if owners > 1 else 0
    # A GPU's batch belongs to the stream that it is asked for on. A queue's, or one that may be stale, is
    # accounted for as it is taken.
    bursts = not on_device and (spec.epochs > 0 or (spec.max_staleness is None and not spec.is_queue))
    prefetch, steps = deliveries[-1]
    slots = max(prefetch, 1) + (steps if bursts else 1) + HELD_SLOTS
    ingestions = _ingestions(job.schedule, inbox_rows)
    return Grain(
        inbox_rows=inbox_rows,
        inbox_slots=inbox_slots,
        segment_rows=inbox_rows,
        deliveries=deliveries,
        ingestions=ingestions,
        bursts=bursts,
        slots=slots,
        cells=cells,
        cell_size=cell_size,
    )


def spare_rows(spec: TableSpec, grain: Grain, rows: int, learners: int) -> int:
    """What a queue's shard of so many rows needs on top, to keep those that learners have yet to take."""
    ahead = grain.prefetch * spec.check_batch_size(None) * learners
    return min(-(-ahead * rows // spec.capacity), rows) if isinstance(spec.sampler, Fifo) else 0


def fit_segments(grain: Grain, spec: TableSpec, capacities: Sequence[int]) -> Grain:
    """Makes segments small next to a shard, so that all shards evict rows of about the same age."""
    shards = sum(rows > 0 for rows in capacities)
    if shards == 1 or spec.is_queue:
        return grain
    most = _clamp(spec.capacity // (16 * shards), 1, grain.inbox_rows)
    ingestions = dict.fromkeys(Ingesting(overlap, min(rows, most)) for overlap, rows in grain.ingestions)
    return replace(grain, segment_rows=most, ingestions=tuple(ingestions))
