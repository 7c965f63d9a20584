"""What each stage of the experience path costs: a fixed time, and a time for each byte.

The placer loads links with the same routes and latencies. A running job replaces these by what it measures.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from conduit_hpc.planning.plan import Plan, Seat, TablePlan
from conduit_hpc.planning.routing import Hop, Router, narrowest
from conduit_hpc.table.spec import TableSpec

USUAL_SAMPLES_PER_INSERT = 32  # assumed of a replay buffer with no limiter that says
MESSAGES_A_BLOCK = 3  # the note, the Get and the receipt
# The interpreter's share, in seconds, with the caches cold as they are after a training step.
ROUND = 100e-6  # an owner's, whatever it moves
WAKE = 100e-6  # until a rank that sleeps has started to answer
HANDOVER = 150e-6  # a learner's, for the first of the batches that it turns into tensors together
PIECE = 10e-6  # an owner's, for each gather


def samples_per_insert(spec: TableSpec) -> float:
    return spec.pace.ratio if spec.pace else spec.epochs or (1 if spec.is_queue else USUAL_SAMPLES_PER_INSERT)


def latency_of(route: Sequence[Hop]) -> float:
    return MESSAGES_A_BLOCK * sum(hop.rate.latency for hop in route)


class Stage(NamedTuple):
    """Seconds for one batch or row."""

    copy: float  # on the owner's core
    link: float  # waiting for other owners


class Costs(NamedTuple):
    """Of one table, to one owner."""

    round: float
    batch: Stage
    row: Stage


def _seconds(route: Sequence[Hop], size: float) -> float:
    return latency_of(route) + size / narrowest(route)


def predicted(plan: Plan, table: TablePlan, owner: Seat) -> Costs:
    kind, owners = plan.nodes[owner.node].kind, len(table.capacities)
    router, rows = Router(kind, plan.paths[owner.node]), table.capacities[owner.index]
    mover = "host" if owner.gpu is None else f"gpu{owner.gpu}"
    fast = table.on_device * table.device_rows[owner.index] / max(rows, 1)
    landing = mover if plan.learners_on_device else "host"
    gather = sum(
        share * _seconds(router.gather(home, mover, landing), table.batch_bytes)
        for home, share in [(mover, fast), ("host", 1 - fast)]
    )
    way = [router.receive(0)] if len(plan.nodes) > 1 else router.within("host", "host")
    held = rows / table.spec.capacity
    reads_all = table.independent or (table.spec.is_queue and not table.spec.epochs)
    # The shares of its learners' batches, and of its writers' rows, that lie with other owners.
    fetched = 1 - min(held / (1 if reads_all else plan.share_of("learner", owner) or 1), 1)
    sent = 1 - min(held / (plan.share_of("actor", owner) or 1), 1)
    size = table.schema.record_size
    return Costs(
        ROUND + math.ceil(math.log2(owners)) * way[0].rate.latency,
        Stage(PIECE + gather, fetched * _seconds(way, table.batch_bytes)),
        Stage(size / narrowest(router.gather("host", mover, mover)), sent * size / narrowest(way)),
    )
