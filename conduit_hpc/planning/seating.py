"""Gives roles to ranks, and GPUs and NUMA domains to roles."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations

from conduit_hpc.planning.fabric import Node, Nodes
from conduit_hpc.planning.job import Job, JobError
from conduit_hpc.planning.plan import Role, Seat, TablePlan
from conduit_hpc.planning.routing import peer_bandwidth

MOST_PERMUTED = 4  # With more kinds of node than this, not all of their orders are tried.


def uses_gpu(key: str, device: str, nodes: Nodes) -> bool:
    has_gpus = any(node.gpu_memory for node in nodes)
    if device == "cuda" and not has_gpus:
        raise JobError(f"{key}.device is cuda, but torch sees no GPU on {nodes[0].name}")
    return device != "cpu" and has_gpus


def count_owners(job: Job, nodes: Nodes) -> int:
    ranks, clients = sum(len(node.ranks) for node in nodes), job.actors.count + job.learners.count
    owners = job.owners.count or max(ranks - clients, len(nodes))
    if owners < len(nodes):
        raise JobError(f"owners.count is {owners}, but each of the {len(nodes)} nodes needs an owner")
    if clients + owners != ranks:
        raise JobError(
            f"the job needs {clients + owners} ranks (actors: {job.actors.count}, "
            f"learners: {job.learners.count}, owners: {owners}), but {ranks} were started: "
            f"pass -n {clients + owners}, or change the counts"
        )
    return owners


def deal(count: int, order: Sequence[int], *limits: Sequence[int]) -> Counter[int]:
    """One at a time round the nodes, up to the first of these limits for each, then up to the next."""
    dealt: Counter[int] = Counter()
    for limit in limits:
        while count and (open_nodes := [n for n in order if dealt[n] < limit[n]][:count]):
            dealt.update(open_nodes)
            count -= len(open_nodes)
    return dealt


def seatings(job: Job, nodes: Nodes, on_gpu: Mapping[Role, bool]) -> Iterator[tuple[Seat, ...]]:
    """Those worth comparing. All spread learners evenly, but give the odd ones to different nodes."""
    owners, indices = count_owners(job, nodes), range(len(nodes))
    gpus, likenesses = [len(node.gpu_memory) for node in nodes], [node.likeness for node in nodes]
    room = [(len(node.ranks) - 1) * (gpus[n] > 0 or not on_gpu["learner"]) for n, node in enumerate(nodes)]
    if sum(room) < job.learners.count:
        raise JobError(
            f"the nodes with GPUs have ranks for {sum(room)} of the {job.learners.count} learners: "
            "start more there, or set learners.device=cpu"
        )
    gpu_orders: dict[object, list[int]] = {}
    kinds, seen = list(dict.fromkeys(likenesses)), []
    orders = (
        permutations(kinds)
        if len(kinds) <= MOST_PERMUTED
        else ([kind, *kinds] for kind in kinds[: 2 * MOST_PERMUTED])
    )
    for kinds_first in orders:
        order = sorted(indices, key=lambda n: kinds_first.index(likenesses[n]))
        learners = deal(
            job.learners.count, order, list(map(min, room, gpus)) if on_gpu["learner"] else room, room
        )
        if learners in seen:
            continue
        seen.append(learners)
        left = [len(node.ranks) - 1 - learners[n] for n, node in enumerate(nodes)]
        for_each_learner = [min(left[n], min(learners[n], gpus[n] or learners[n]) - 1) for n in indices]
        for_each_gpu = [min(left[n], gpus[n] * on_gpu["owner"] - 1) for n in indices]
        beside_learners = [for_each_gpu[n] * (learners[n] > 0) for n in indices]
        more = deal(owners - len(nodes), order, for_each_learner, beside_learners, for_each_gpu, left)
        seats: dict[int, Seat] = {}
        seated: Counter[Role] = Counter()
        for n, node in enumerate(nodes):
            crew: dict[Role, int] = {"owner": 1 + more[n], "learner": learners[n], "actor": left[n] - more[n]}
            if (key := (likenesses[n], learners[n])) not in gpu_orders:
                gpu_orders[key] = _gpu_order(node, learners[n] * on_gpu["learner"])
            seats |= zip(node.ranks, _seat_node(n, node, crew, seated, on_gpu, gpu_orders[key]), strict=True)
            seated.update(crew)
        yield tuple(seats[rank] for rank in sorted(seats))


def _gpu_order(node: Node, learners: int) -> list[int]:
    """The learners' GPUs, far apart so that each has neighbours to spare, then the rest, nearest first."""
    count = len(node.gpu_memory)
    taken = list(range(0, count, max(count // learners, 1)))[:learners] if learners else []
    others = [gpu for gpu in range(count) if gpu not in taken]
    return taken + sorted(
        others, key=lambda gpu: -max((peer_bandwidth(node.kind, gpu, to) for to in taken), default=0)
    )


def _seat_node(
    n: int,
    node: Node,
    crew: Mapping[Role, int],
    seated: Counter[Role],
    on_gpu: Mapping[Role, bool],
    gpus: list[int],
) -> Iterator[Seat]:
    """A node's first rank is an owner. The i-th learner, owner and GPU go together."""
    domains = [index for index, domain in enumerate(node.kind.numa) if domain.cores] or [0]
    for role, count in crew.items():
        for local in range(count):
            place = -1 - local if role == "actor" else local  # Actors take the GPUs from the other end.
            gpu = gpus[place % len(gpus)] if on_gpu[role] and gpus else None
            beside = (
                range(local % len(gpus), crew["owner"], len(gpus))
                if role == "learner" and gpu is not None
                else ()
            )
            owner = beside[local // len(gpus) % len(beside)] if beside else local % crew["owner"]
            numa = domains[place % len(domains)] if gpu is None else node.kind.gpus[gpu].numa
            yield Seat(role, seated[role] + local, n, seated["owner"] + owner, gpu, numa)


def attach_actors(seats: Sequence[Seat], tables: Sequence[TablePlan]) -> tuple[Seat, ...]:
    """Shares a node's actors among its owners as its rows are shared, so that new rows stay put."""
    owners: dict[int, list[int]] = {}
    for seat in sorted((seat for seat in seats if seat.role == "owner"), key=lambda seat: seat.index):
        owners.setdefault(seat.node, []).append(seat.index)
    shares = [
        sum(shard)
        for shard in zip(
            *([round(99 * rows / max(t.capacities)) for rows in t.capacities] for t in tables), strict=True
        )
    ] or [1] * len(seats)
    attached: Counter[int] = Counter()

    def attach(actor: Seat) -> Seat:
        owner = min(owners[actor.node], key=lambda owner: (attached[owner] + 0.5) / (shares[owner] + 1e-3))
        attached[owner] += 1
        return replace(actor, owner=owner)

    return tuple(attach(seat) if seat.role == "actor" else seat for seat in seats)
