"""Nodes that are alike in hardware, roles and memory. They share variables, so planning scales."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from conduit_hpc.planning.plan import Plan, Seat
from conduit_hpc.planning.routing import Router


@dataclass(eq=False)
class Group:
    """Owners are numbered within a node."""

    router: Router
    gpus: list[int | None]  # of each owner
    nics: list[int]
    learners: Counter[int]  # by owner
    writers: int
    nodes: list[int] = field(default_factory=list)
    first_owners: list[int] = field(default_factory=list)

    def end(self, owner: int, is_on_gpu: bool) -> str:
        return f"gpu{self.gpus[owner]}" if is_on_gpu and self.gpus[owner] is not None else "host"

    def everywhere(self, owner: int) -> list[int]:
        """That owner's index in the job, on each of the nodes."""
        return [first + owner for first in self.first_owners]


def group_nodes(plan: Plan) -> list[Group]:
    crews: defaultdict[int, list[Seat]] = defaultdict(list)
    for seat in sorted(plan.seats, key=lambda seat: seat.index):
        crews[seat.node].append(seat)
    writer = "actor" if plan.all("actor") else "learner"
    groups: dict[object, Group] = {}
    for n, node in enumerate(plan.nodes):
        owners = [seat for seat in crews[n] if seat.role == "owner"]
        key = node.likeness, frozenset(Counter(seat.role for seat in crews[n]).items())
        if key not in groups:
            gpus, kind = [owner.gpu for owner in owners], node.kind
            nics = [i % len(kind.nics) if gpu is None else kind.gpus[gpu].nic for i, gpu in enumerate(gpus)]
            learners = Counter(seat.owner - owners[0].index for seat in crews[n] if seat.role == "learner")
            writers = sum(seat.role == writer for seat in crews[n])
            groups[key] = Group(Router(kind, plan.paths[n]), gpus, nics, learners, writers)
        groups[key].nodes.append(n)
        groups[key].first_owners.append(owners[0].index)
    return list(groups.values())
