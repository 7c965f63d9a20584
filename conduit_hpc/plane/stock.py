"""One owner's shard of one table as a job starts: empty, loaded from a file, or restored."""

from typing import Any, NamedTuple

import numpy as np

from conduit_hpc.memory import HOST, Memory
from conduit_hpc.planning.grain import spare_rows
from conduit_hpc.planning.job import Job, JobError
from conduit_hpc.planning.plan import Plan
from conduit_hpc.table.ids import Era
from conduit_hpc.table.queues import QueueShard
from conduit_hpc.table.rows import Rows
from conduit_hpc.table.shard import Identity, Shard
from conduit_hpc.table.shards import make_shard


class Stock(NamedTuple):
    shard: Shard
    tag: int
    eras: list[Era]
    backlog: list[Rows]  # of a queue that was saved with more rows than it holds
    entry: dict[str, Any]  # the table's in the checkpoint, or nothing


def make_stock(
    job: Job, plan: Plan, index: int, me: int, gpu: Memory, tag: int, restart: int, saved: Any
) -> Stock:
    """`gpu` is the owner's device memory, or HOST if it has none. `saved` is a SavedTable, if it resumes."""
    table, owners = plan.tables[index], len(plan.all("owner"))
    rows, fast = table.capacities[me], table.device_rows[me]
    spare = spare_rows(table.spec, table.grain, rows, table.learners)
    fast += spare * (fast == rows)
    tiers = [(gpu if fast and table.on_device else HOST, fast), (HOST, max(rows, 1) + spare - fast)]
    seed = np.random.SeedSequence(job.seed, spawn_key=(index, me + 1, *[restart] * (restart > 0)))
    mover = gpu if table.on_device or plan.learners_on_device else HOST
    shard = make_shard(
        table.spec, table.schema, tiers, mover, Identity(seed, tag, me, owners), reserve=job.placement.reserve
    )
    if isinstance(shard, QueueShard):
        shard.spare = spare
    if saved:
        from conduit_hpc.table.saving.restoring import restore

        try:
            eras, backlog = restore(shard, table.spec, saved, table.capacities, me, resumes=True)
        except ValueError as error:
            raise ValueError(f"table '{table.name}': {error}") from None
        return Stock(shard, tag, eras, backlog, saved.entry)
    if path := job.tables[table.name].load:
        from conduit_hpc.table.saving.loading import load

        try:
            load(path, shard, table.spec, table.capacities, me, table.name)
        except (OSError, ValueError) as error:
            raise JobError(f"tables.{table.name}.load: {error}") from None
    return Stock(shard, tag, [Era(0, owners)], [], {})
