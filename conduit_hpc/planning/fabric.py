"""The fabric map, which says what a machine's nodes have, and the nodes that one job is given."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Final, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from conduit_hpc.planning.job import Bytes, Section, Transfer, Whole, lowered

VERSION: Final = 1
TRANSFERS: tuple[Transfer, ...] = get_args(Transfer)
Path = Annotated[Literal["gather"] | Transfer, BeforeValidator(lowered)]
MOST_GPUS, MOST_PARTS, MOST_CORES = 128, 1024, 100_000  # on a node; the parts are NUMA domains or NICs


def _end(name: str) -> str:
    if not re.fullmatch(r"host|switch|network|(gpu|nic)([0-9]{1,9}|\*)", name):
        raise ValueError("should be host, gpuN, switch, nicN or network")
    return name


def _ranges(cores: str) -> list[range]:
    found = re.findall(r"(\d+)(?:-(\d+))?", cores)
    return [range(int(first), int(last or first) + 1) for first, last in found]


def _core_list(cores: str) -> str:
    if not re.fullmatch(r"(\d{1,5}(-\d{1,5})?(,\s*|$))*", cores):
        raise ValueError("should list cores, as in 0-7,16")
    return cores


End = Annotated[str, BeforeValidator(lowered), AfterValidator(_end)]


class Rate(Section):
    bandwidth: Annotated[float, Field(gt=0, allow_inf_nan=False)]  # bytes a second, in one direction
    latency: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0

    def seconds(self, size: float) -> float:
        return self.latency + size / self.bandwidth


class Link(Section):
    """It holds in both directions, unless the other has an entry too. `gpu*` and `nic*` stand for each."""

    between: tuple[End, End]
    paths: dict[Path, Rate] = Field(default_factory=dict)
    unusable: dict[Path, str] = Field(default_factory=dict)  # with the reason


class Numa(Section):
    cores: Annotated[str, BeforeValidator(str), Field(max_length=MOST_CORES), AfterValidator(_core_list)]
    memory: Bytes

    @property
    def core_set(self) -> set[int]:
        return set().union(*_ranges(self.cores))


class Gpu(Section):
    model: str
    memory: Bytes
    numa: Whole = 0
    nic: Whole = 0  # the nearest
    pci: str | None = None


class Nic(Section):
    name: str
    numa: Whole = 0


class NodeType(Section):
    name: Annotated[str, BeforeValidator(str)]
    hosts: list[str] = Field(default_factory=list)
    memory: Bytes  # that a job may use
    numa: Annotated[list[Numa], Field(min_length=1, max_length=MOST_PARTS)]
    gpus: list[Gpu] = Field(default_factory=list, max_length=MOST_GPUS)
    nics: Annotated[list[Nic], Field(min_length=1, max_length=MOST_PARTS)]
    links: list[Link]

    @model_validator(mode="after")
    def _check_references(self) -> "NodeType":
        if sum(len(cores) for domain in self.numa for cores in _ranges(domain.cores)) > MOST_CORES:
            raise ValueError(f"a node has at most {MOST_CORES:,} cores")
        counts = {"numa": len(self.numa), "gpu": len(self.gpus), "nic": len(self.nics)}
        named = [("numa", part.numa) for part in self.gpus] + [("numa", part.numa) for part in self.nics]
        named += [("nic", gpu.nic) for gpu in self.gpus]
        named += [(end[:3], int(end[3:])) for link in self.links for end in link.between if end[3:].isdigit()]
        for part, index in named:
            if index >= counts[part]:
                raise ValueError(f"there is no {part}{index}")
        gpus = [f"gpu{index}" for index in range(len(self.gpus))]
        for ends in [("host", "host"), *((end, gpu) for gpu in gpus for end in ("host", gpu))]:
            if "gather" not in self.paths(*ends):
                raise ValueError(f"the link between {ends[0]} and {ends[1]} needs the path 'gather'")
        return self

    def paths(self, source: str, target: str) -> dict[str, Rate]:
        """The usable paths from one end to the other."""
        forms = [(source, target), (target, source)]
        if source == target or source[:3] != target[:3]:  # `gpu*` to `gpu*` is each GPU to itself
            forms += [(re.sub(r"\d+", "*", first), re.sub(r"\d+", "*", second)) for first, second in forms]
        listed = {link.between: link.paths for link in self.links}
        return next((dict(listed[form].items()) for form in forms if form in listed), {})

    def hardware(self) -> str:
        """What two nodes must share to count as alike."""
        return f"{len(self.gpus)} GPUs, {len(self.numa)} NUMA domains"

    def without_device_paths(self) -> "NodeType":
        links = [
            link.model_copy(
                update={"paths": {path: rate for path, rate in link.paths.items() if "device" not in path}}
            )
            for link in self.links
        ]
        return self.model_copy(update={"links": links})


class FabricMap(Section):
    version: Literal[1]
    origin: Annotated[Literal["probed", "published"], BeforeValidator(lowered)]
    sources: list[str] = Field(default_factory=list)
    node_types: Annotated[list[NodeType], Field(min_length=1)]

    def type_of(self, host: str, found: NodeType) -> NodeType:
        """The type of a running node, whose hardware is `found`. Raises ValueError if the map has none."""

        def fits(kind: NodeType) -> bool:
            models = [[(gpu.model, gpu.pci) for gpu in node.gpus] for node in (kind, found)]
            is_same = models[0] == models[1] and sum(len(d.core_set) for d in kind.numa) == sum(
                len(d.core_set) for d in found.numa
            )
            return kind.hardware() == found.hardware() and (is_same or self.origin == "published")

        candidates = [kind for kind in self.node_types if host in kind.hosts] or self.node_types
        if not (fitting := [kind for kind in candidates if fits(kind)]):
            raise ValueError(
                f"the map is of other hardware: {host} has {_details(found)}, and the map has "
                f"{_details(candidates[0])}. Run `conduit probe` on these nodes, or leave the map out"
            )
        kind = max(fitting, key=lambda kind: len(kind.hosts))
        # Only a self-test can vouch for GPU-aware MPI.
        return kind if self.origin == "probed" else kind.without_device_paths()

    def nodes(self, count: int | None) -> list[tuple[str, NodeType]]:
        """The first hosts by name. Any more than the map lists are of its commonest type."""
        listed = [(host, kind) for kind in self.node_types for host in kind.hosts]
        listed.sort(key=lambda entry: re.sub(r"\d+", lambda digits: digits[0].zfill(12), entry[0]))
        usual, count = max(self.node_types, key=lambda kind: len(kind.hosts)), count or len(listed) or 1
        return listed[:count] + [(f"{usual.name}-{n}", usual) for n in range(len(listed), count)]


def _details(kind: NodeType) -> str:
    gpus = (
        f" ({kind.gpus[0].model}{f' at {kind.gpus[0].pci}' if kind.gpus[0].pci else ''})" if kind.gpus else ""
    )
    return f"{sum(len(domain.core_set) for domain in kind.numa)} cores, {kind.hardware()}{gpus}"


@dataclass(frozen=True)
class Node:
    name: str
    kind: NodeType
    ranks: tuple[int, ...]  # the job's ranks that run here
    host_memory: int  # free bytes
    gpu_memory: tuple[int, ...] = ()  # free bytes on each GPU

    @property
    def likeness(self) -> tuple[object, ...]:
        """Equal for nodes that a plan treats alike: free memory may differ by a tenth."""
        sizes = (round(7 * math.log2(size + 1)) for size in (self.host_memory, *self.gpu_memory))
        return self.kind.name, len(self.ranks), *sizes


Nodes = Sequence[Node]
