"""Which links a byte crosses on its way from a shard to a learner, and by which path."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from conduit_hpc.planning.fabric import TRANSFERS, Nodes, NodeType, Rate
from conduit_hpc.planning.job import JobError, Transfer
from conduit_hpc.planning.plan import Paths, Seat

RMA_PREFERENCE = 1.1  # Two-sided has to be this much faster to be chosen.
_UNKNOWN = Rate(bandwidth=5e9, latency=5e-6)  # for a path that the job file pins and the map lacks


class Hop(NamedTuple):
    source: str
    target: str
    rate: Rate

    @property
    def name(self) -> str:
        return f"{self.source} memory" if self.source == self.target else f"{self.source} → {self.target}"


def peer_route(kind: NodeType, source: int, target: int, path: str) -> list[Hop]:
    """The widest of the shortest routes between two GPUs, or none."""
    ends = [f"gpu{index}" for index in range(len(kind.gpus))] + ["switch"]
    routes: dict[str, list[Hop]] = {f"gpu{source}": []}
    frontier = dict(routes)
    while frontier and f"gpu{target}" not in routes:
        longer = [
            [*route, Hop(here, there, rate)]
            for here, route in frontier.items()
            for there in ends
            if there not in routes and (rate := kind.paths(here, there).get(path))
        ]
        frontier = {route[-1].target: route for route in sorted(longer, key=narrowest)}
        routes |= frontier
    return routes.get(f"gpu{target}", [])


def narrowest(route: Sequence[Hop]) -> float:
    return min((hop.rate.bandwidth for hop in route), default=math.inf)


def peer_bandwidth(kind: NodeType, source: int, target: int) -> float:
    """For ranking neighbours: a route of several hops takes from more links."""
    routes = (peer_route(kind, source, target, path) for path in TRANSFERS if path.startswith("device"))
    return max((narrowest(route) / len(route) for route in routes if route), default=0)


def choose_paths(nodes: Nodes, seats: Sequence[Seat], pinned: str, size: float) -> Paths:
    """The paths for blocks of this size. Device paths serve all links or none."""
    on_device = all(seat.gpu is not None for seat in seats if seat.role != "actor")
    if pinned in TRANSFERS:
        if pinned.startswith("device") and not on_device:
            raise JobError(f"placement.path: {pinned} needs the learners and every owner on GPUs")
        return ((pinned, pinned),) * len(nodes)
    kinds = {node.kind.name: node.kind for node in nodes}
    goes_near, goes_far = sum(seat.role == "owner" for seat in seats) > len(nodes), len(nodes) > 1

    def best(prefix: str) -> dict[str, list[Any]]:
        return {
            name: [_best(kind, prefix, far, size) for far in (False, True)] for name, kind in kinds.items()
        }

    chosen = best("device_") if on_device and (goes_near or goes_far) else {}
    if not chosen or any((goes_near and not near) or (goes_far and not far) for near, far in chosen.values()):
        chosen = best("")
    filled: dict[str, Any] = {
        name: (near or far or "rma", far or near or "rma") for name, (near, far) in chosen.items()
    }
    return tuple(filled[node.kind.name] for node in nodes)


def _best(kind: NodeType, prefix: str, far: bool, size: float) -> str | None:
    seconds = {}
    for path, handicap in [(f"{prefix}rma", 1), (f"{prefix}two_sided", RMA_PREFERENCE)]:
        if far:
            rates = [kind.paths("nic0", "network").get(path)]
        elif prefix and len(kind.gpus) > 1:
            rates = [hop.rate for hop in peer_route(kind, 0, 1, path)] or [None]
        else:
            rates = [kind.paths(*["gpu0" if prefix else "host"] * 2).get(path)]
        if all(rates):
            seconds[path] = handicap * max(rate.seconds(size) for rate in rates if rate)
    return min(seconds, key=seconds.__getitem__, default=None)


class Router:
    """The legs of a row's journey on one node. An end is "host" or "gpuN"."""

    def __init__(self, kind: NodeType, paths: tuple[Transfer, Transfer]) -> None:
        self._kind, (self._near, self._far) = kind, paths
        self.is_direct = self._near.startswith("device")
        self._peers: dict[tuple[str, str], list[Hop]] = {}

    def _hop(self, source: str, target: str, path: str) -> Hop:
        return Hop(source, target, self._kind.paths(source, target).get(path, _UNKNOWN))

    def gather(self, source: str, mover: str, target: str) -> list[Hop]:
        """A gather by the `mover`, which reads and writes the other ends over its link to the host."""
        legs = [(source, mover), (mover, target)]
        return [self._hop(*leg, "gather") for leg in [leg for leg in legs if leg[0] != leg[1]] or legs[:1]]

    def within(self, source: str, target: str) -> list[Hop]:
        if source == target:
            return [self._hop(source, target, self._near)]
        if (source, target) not in self._peers:
            route = peer_route(self._kind, int(source[3:]), int(target[3:]), self._near)
            self._peers[source, target] = route or [Hop(source, target, _UNKNOWN)]
        return self._peers[source, target]

    def send(self, nic: int) -> Hop:
        return self._hop(f"nic{nic}", "network", self._far)

    def receive(self, nic: int) -> Hop:
        return self._hop("network", f"nic{nic}", self._far)
