"""Plans a job that is not running: it chooses the ranks for each node too."""

from collections import Counter
from collections.abc import Sequence

from conduit_hpc.planning import seating
from conduit_hpc.planning.fabric import FabricMap, Node, NodeType
from conduit_hpc.planning.job import MOST_RANKS, Job, JobError
from conduit_hpc.planning.placer import place
from conduit_hpc.planning.plan import Plan


def _nodes(hosts: Sequence[tuple[str, NodeType]], *counts: Counter[int]) -> list[Node]:
    nodes, first = [], 0
    for n, (name, kind) in enumerate(hosts):
        ranks = tuple(range(first, first + sum(count[n] for count in counts)))
        nodes.append(Node(name, kind, ranks, kind.memory, tuple(gpu.memory for gpu in kind.gpus)))
        first += len(ranks)
    return nodes


def plan_on(job: Job, fabric: FabricMap, count: int | None) -> Plan:
    """Unless the job counts its owners, every GPU that has a learner or is worth holding rows gets one."""
    if (ranks := job.actors.count + job.learners.count + (job.owners.count or count or 0)) > MOST_RANKS:
        raise JobError(f"a plan has at most {MOST_RANKS:,} ranks, not {ranks:,}")
    hosts = fabric.nodes(count)
    order, endless = range(len(hosts)), [MOST_RANKS] * len(hosts)
    gpus = [len(kind.gpus) for _, kind in hosts]
    on_gpus = [its * (job.learners.device != "cpu") for its in gpus]
    learners = seating.deal(
        job.learners.count, order, on_gpus, [MOST_RANKS * its for its in on_gpus], endless
    )
    actors = seating.deal(job.actors.count, order[::-1], endless)

    def with_owners(owners: Counter[int]) -> Plan:
        return place(job, _nodes(hosts, owners, learners, actors))

    if job.owners.count:
        needed = [max(min(learners[n], gpus[n]), 1) for n in order]
        return with_owners(seating.deal(job.owners.count, order, [1] * len(hosts), needed, gpus, endless))
    holds_rows = any(
        table.device == "cuda" or (table.device == "auto" and any(on_gpus)) for table in job.tables.values()
    )
    plan = with_owners(
        Counter({n: max(gpus[n] if holds_rows else min(on_gpus[n], learners[n]), 1) for n in order})
    )
    busy = {seat.owner for seat in plan.all("learner")}
    busy |= {owner for table in plan.tables for owner, rows in enumerate(table.capacities) if rows}
    if any(table.split for table in job.tables.values()) or job.placement.rows == "even":
        return plan
    # Owners are seated nearest first, so those up to the last busy one are kept.
    firsts: dict[int, int] = {}
    kept = Counter(dict.fromkeys(order, 1))
    for owner in plan.all("owner"):
        if owner.index - firsts.setdefault(owner.node, owner.index) and owner.index in busy:
            kept[owner.node] = owner.index - firsts[owner.node] + 1
    return plan if kept.total() == len(plan.all("owner")) else with_owners(kept)
