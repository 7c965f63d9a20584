"""What planning decides."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal, NamedTuple

from conduit_hpc.planning.fabric import Nodes
from conduit_hpc.planning.job import Transfer
from conduit_hpc.table.delivered import Delivered
from conduit_hpc.table.recipe import Recipe
from conduit_hpc.table.rules import Fifo
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.spec import TableSpec
from conduit_hpc.transport.channel import LaneShape
from conduit_hpc.transport.inbox import InboxSpec

Role = Literal["actor", "learner", "owner"]
Paths = tuple[tuple[Transfer, Transfer], ...]  # for each node, how rows leave an owner: within it, beyond it
Routes = tuple[tuple[int, int, int], ...]  # (owner, learner, rows a step) that should go together


@dataclass(frozen=True)
class Seat:
    """One rank's part in the job."""

    role: Role
    index: int  # its rank within the role
    node: int
    owner: int  # the index of the owner that serves it, or its own
    gpu: int | None
    numa: int

    @property
    def number(self) -> int:
        """Distinct for every client."""
        return 2 * self.index + (self.role == "actor")

    @property
    def name(self) -> str:
        return f"{self.role} {self.index}"

    @property
    def device(self) -> str:
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"


class Delivering(NamedTuple):
    prefetch: int  # batches drawn ahead. With 0, all the work is inside the learner's wait.
    steps: int  # batches that a learner asks for together, and that one round serves


class Ingesting(NamedTuple):
    overlap: bool  # Without it, a write returns once its rows are in a shard.
    segment: int  # rows that gather in an inbox before the owner takes them


@dataclass(frozen=True)
class Grain:
    """The buffers that a table's rows travel through, and the schedules that they and the job allow."""

    inbox_rows: int  # the most rows that a writer may have pending
    inbox_slots: int  # A writer of many environments may raise `inbox_rows` up to this.
    segment_rows: int  # the most rows that a round takes from one writer, and that a shard may run ahead
    deliveries: tuple[Delivering, ...]  # from the shallowest
    ingestions: tuple[Ingesting, ...]  # likewise
    bursts: bool  # whether a learner turns a round's batches into tensors together
    slots: int  # landing slots for each learner
    cells: int  # blocks that an owner can have on offer at once
    cell_size: int

    @property
    def prefetch(self) -> int:
        """The deepest."""
        return self.deliveries[-1].prefetch


@dataclass(frozen=True)
class TablePlan:
    name: str
    spec: TableSpec
    schema: Schema
    recipe: Recipe
    delivered: Delivered
    batch_size: int
    learners: int
    independent: bool
    on_device: bool
    grain: Grain
    capacities: tuple[int, ...] = ()  # rows, for each owner
    device_rows: tuple[int, ...] = ()  # those of them in its first tier, which is its GPU's if `on_device`
    routes: Routes = ()

    @property
    def batch_bytes(self) -> float:
        """As it travels. A ragged field is taken to be half full."""
        fixed = sum(field.size for field in self.recipe.schema.fields)
        return self.batch_size * (fixed + self.recipe.ragged_size / 2)

    @property
    def is_split(self) -> bool:
        return any(
            0 < on_device < rows for on_device, rows in zip(self.device_rows, self.capacities, strict=True)
        )

    @property
    def minibatches(self) -> int:
        """Those of a generation, for each learner."""
        return self.spec.epochs * -(-self.spec.capacity // (self.batch_size * self.learners))


@dataclass(frozen=True)
class Plan:
    seats: tuple[Seat, ...]  # by world rank
    tables: tuple[TablePlan, ...]
    nodes: Nodes
    paths: Paths

    @property
    def device_transfers(self) -> bool:
        """Whether batches go from GPU to GPU without the host."""
        return self.paths[0][0].startswith("device")

    @property
    def has_rma(self) -> bool:
        return any(path.endswith("rma") for paths in self.paths for path in paths)

    def two_sided(self, source: Seat, taker: Seat) -> bool:
        return self.paths[source.node][source.node != taker.node].endswith("two_sided")

    def all(self, role: Role) -> list[Seat]:
        return self._by_role.get(role, [])

    @cached_property
    def _by_role(self) -> dict[Role, list[Seat]]:
        ordered = sorted(self.seats, key=lambda seat: (seat.role, seat.index))
        return {role: list(seats) for role, seats in groupby(ordered, lambda seat: seat.role)}

    def share_of(self, role: Role, owner: Seat) -> float:
        """The share of a role's ranks that this owner serves."""
        return self._served[role, owner.index] / max(len(self.all(role)), 1)

    @cached_property
    def _served(self) -> Counter[tuple[Role, int]]:
        return Counter((seat.role, seat.owner) for seat in self.seats)

    @cached_property
    def learners_on_device(self) -> bool:
        return self.all("learner")[0].gpu is not None

    def lanes(self, client: Seat) -> list[LaneShape]:
        return [
            LaneShape(
                inbox=InboxSpec(
                    schema=table.schema,
                    slot_count=table.grain.inbox_slots,
                    capacity=table.grain.inbox_rows,
                    is_episodic=table.spec.view is not None,
                    keeps_groups=isinstance(table.spec.sampler, Fifo),
                ),
                delivered=table.delivered,
                batch_size=table.batch_size,
                slots=table.grain.slots if client.role == "learner" else 0,
                on_device=self.learners_on_device,
            )
            for table in self.tables
        ]

    def summary(self) -> str:
        counts = {role: len(self.all(role)) for role in ("actor", "learner", "owner")}
        counts["node"] = len({seat.node for seat in self.seats})
        parts = [", ".join(f"{count} {word}{'s' * (count != 1)}" for word, count in counts.items())]
        places: dict[str, list[str]] = {"host": [], "GPU": [], "GPU and host": []}
        for table in self.tables:
            share = table.on_device * sum(table.device_rows) / table.spec.capacity
            places["host" if share == 0 else "GPU" if share == 1 else "GPU and host"].append(
                f"'{table.name}'"
            )
        for place, names in places.items():
            if names:
                parts.append(
                    f"{', '.join(names) if len(names) < 5 else f'{len(names)} tables'} in {place} memory"
                )
        if counts["owner"] > 1:
            used = {paths[far] for paths in self.paths for far in (0, 1) if counts["node"] > 1 or not far}
            how = " and ".join(
                sorted({"two-sided" if path.endswith("two_sided") else "RMA" for path in used})
            )
            has_gpus = self.learners_on_device or any(table.on_device for table in self.tables)
            parts.append(
                how + (" from GPU to GPU" if self.device_transfers else " staged through the host" * has_gpus)
            )
        return "; ".join(parts)
