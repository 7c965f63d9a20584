"""Measures the links of the nodes that a communicator's ranks are on, and sorts those nodes into types."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from mpi4py import MPI

from conduit_hpc.memory import HOST, Memory, memory_on
from conduit_hpc.planning.fabric import VERSION, FabricMap, Link, NodeType, Rate
from conduit_hpc.planning.hardware import Hardware
from conduit_hpc.planning.job import Transfer
from conduit_hpc.planning.stopwatch import Transfers, time_gather
from conduit_hpc.transport import backoff

ALIKE = 1.15  # Nodes whose network rates are within this factor are of one type.
SEND, RECEIVE = ("nic*", "network"), ("network", "nic*")

Ends = tuple[str, str]


def ring_phases(nodes: int) -> Iterator[list[tuple[int, int]]]:
    """Every node sends to both of its neighbours, in phases within which no node takes part twice."""
    for direction in (1, -1)[: 1 + (nodes > 2)]:
        for colour in range(3):
            edges = [n for n in range(nodes) if (2 if n == nodes - 1 and nodes % 2 else n % 2) == colour]
            if edges:
                yield [(n, (n + 1) % nodes)[::direction] for n in edges]  # type: ignore[misc]


class Probe:
    """Every method is collective. A node's findings are kept by its first rank."""

    def __init__(self, comm: MPI.Intracomm, node: MPI.Intracomm, hardware: Hardware, seconds: float) -> None:
        """`seconds` is about how long each measurement lasts."""
        self._comm, self._hardware, self._seconds = comm, hardware, seconds
        self._is_first = node.rank == 0
        self._firsts: Any = comm.Split(0 if self._is_first else MPI.UNDEFINED, comm.rank)
        self._pair: Any = node.Split(0 if node.rank < 2 <= node.size else MPI.UNDEFINED, node.rank)
        self._found: defaultdict[Ends, dict[str, Rate | str]] = defaultdict(dict)
        for link in hardware.node.links:
            self._found[link.between].update(link.paths.items())
        self.all_have_gpus = comm.allreduce(bool(hardware.node.gpus), MPI.LAND)
        # One node measures for all of its kind, so that nodes which share a machine leave each other alone.
        kinds = comm.allgather(hardware.node.hardware() if self._is_first else None)
        self._measurer = kinds.index(hardware.node.hardware())
        self._measures = node.bcast(self._measurer == comm.rank)

    def _within_nodes(self, measure: Callable[[], dict[Ends, dict[str, Rate | str]]]) -> None:
        found = measure() if self._measures else {}
        backoff.barrier(self._comm)
        for ends, paths in self._comm.allgather(found)[self._measurer].items():
            self._found[ends].update(paths)

    def time_gathers(self) -> None:
        def measure() -> dict[Ends, dict[str, Rate | str]]:
            ways: dict[Ends, tuple[Memory, Memory]] = (
                {("host", "host"): (HOST, HOST)} if self._is_first else {}
            )
            if ways and self._hardware.node.gpus:
                gpu = memory_on("cuda:0")
                ways |= {("host", "gpu*"): (gpu, HOST), ("gpu*", "gpu*"): (gpu, gpu)}
            return {ends: {"gather": time_gather(*way, self._seconds)} for ends, way in ways.items()}

        self._within_nodes(measure)

    def rule_out(self, path: Transfer, reason: str) -> None:
        """Until `time_transfers` finds otherwise."""
        near = [peers.between for peers in self._hardware.peers] or [("gpu*", "gpu*")]
        for ends in [*(near if path.startswith("device") else [("host", "host")]), SEND, RECEIVE]:
            self._found[ends][path] = reason

    def time_transfers(self, path: Transfer) -> None:
        on_device, two_sided = path.startswith("device"), path.endswith("two_sided")
        self.rule_out(path, "not measured: that takes two ranks on a node, or two nodes")

        def verdict(rates: Sequence[Rate | None]) -> Rate | str:
            return (
                max((rate for rate in rates if rate), key=lambda rate: rate.bandwidth)
                if all(rates)
                else "the bytes arrived changed"
            )

        def measure() -> dict[Ends, dict[str, Rate | str]]:
            found: dict[Ends, dict[str, Rate | str]] = {}
            for links, gpus in self._classes(on_device) if self._pair else ():
                transfers = Transfers(self._pair, _memory(gpus and gpus[self._pair.rank]), two_sided)
                rate = verdict(list(transfers.time([(0, 1)], self._seconds).values()))
                transfers.free()
                found |= {ends: {path: rate} for ends in links}
            return found

        self._within_nodes(measure)
        if self._firsts and self._firsts.size > 1:
            transfers = Transfers(self._firsts, _memory("cuda:0" if on_device else None), two_sided)
            rates: dict[tuple[int, int], Rate | None] = {}
            for pairs in ring_phases(self._firsts.size):
                rates |= transfers.time(pairs, self._seconds)
            transfers.free()
            for end, ends in enumerate([SEND, RECEIVE]):  # A pair is as slow as the slower of its two ends.
                self._found[ends][path] = verdict(
                    [rate for pair, rate in rates.items() if pair[end] == self._firsts.rank]
                )
        backoff.barrier(self._comm)

    def _classes(self, on_device: bool) -> Iterator[tuple[list[Ends], Sequence[str] | None]]:
        """Each class of link within a node, with two devices that have one between them."""
        if not on_device:
            yield [("host", "host")], None
        elif not self._hardware.peers:
            yield [("gpu*", "gpu*")], ["cuda:0", "cuda:0"]
        for _, group in groupby(
            sorted(self._hardware.peers * on_device, key=lambda peers: peers.kind), lambda p: p.kind
        ):
            links = [peers.between for peers in group]
            ends = [end for link in links for end in link if end != "switch"]
            yield links, [f"cuda:{end[3:]}" for end in ends[:2]]

    def node_types(self) -> list[NodeType]:
        """Each node's, in the order of their first ranks."""
        links = [
            Link(
                between=ends,
                paths={path: rate for path, rate in paths.items() if isinstance(rate, Rate)},  # type: ignore[misc]
                unusable={path: why for path, why in paths.items() if isinstance(why, str)},  # type: ignore[misc]
            )
            for ends, paths in self._found.items()
        ]
        mine = self._hardware.node.model_copy(update={"links": links}) if self._is_first else None
        return _merged([node for node in self._comm.allgather(mine) if node])

    def map(self) -> FabricMap:
        return FabricMap(
            version=VERSION,
            origin="probed",
            node_types=list({kind.name: kind for kind in self.node_types()}.values()),
        )


def _memory(device: Any) -> Memory:
    if not device:
        return HOST
    torch.cuda.set_device(device)  # MPI works on the current device.
    return memory_on(device)


def _are_alike(one: NodeType, other: NodeType) -> bool:
    def best(node: NodeType, ends: Ends) -> float:
        return max((rate.bandwidth for rate in node.paths(*ends).values()), default=1)

    usable = [[(link.between, set(link.paths)) for link in node.links] for node in (one, other)]
    ratios = [best(one, ends) / best(other, ends) for ends in (SEND, RECEIVE)] + [
        (one.memory / other.memory) ** 0.5
    ]
    is_same = one.gpus == other.gpus and [d.cores for d in one.numa] == [d.cores for d in other.numa]
    return is_same and usable[0] == usable[1] and all(1 / ALIKE < ratio < ALIKE for ratio in ratios)


def _merged(nodes: Sequence[NodeType]) -> list[NodeType]:
    """For each node, a type with the median rates of all that are like it."""
    groups: list[list[int]] = []
    for index, node in enumerate(nodes):
        if not (group := next((group for group in groups if _are_alike(nodes[group[0]], node)), [])):
            groups.append(group)
        group.append(index)
    types: dict[int, NodeType] = {}
    for number, group in enumerate(groups):
        members, links = [nodes[index] for index in group], []
        for same in zip(*(member.links for member in members), strict=True):
            ranked = {
                path: sorted((link.paths[path] for link in same), key=lambda rate: rate.bandwidth)
                for path in same[0].paths
            }
            links.append(
                same[0].model_copy(
                    update={"paths": {path: rates[len(rates) // 2] for path, rates in ranked.items()}}
                )
            )
        changes = {"name": f"type{number}", "hosts": [member.name for member in members], "links": links}
        kind = members[0].model_copy(update=changes | {"memory": min(member.memory for member in members)})
        types |= dict.fromkeys(group, kind)
    return [types[index] for index in range(len(nodes))]
