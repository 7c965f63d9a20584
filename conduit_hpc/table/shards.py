"""Makes the kind of shard that a table's settings call for, and says what it will cost."""

from conduit_hpc.memory import HOST, Memory
from conduit_hpc.table.episodes import EpisodeShard
from conduit_hpc.table.queues import EpochShard, QueueShard
from conduit_hpc.table.rules import Prioritized
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.shard import Identity, Shard
from conduit_hpc.table.spec import TableSpec
from conduit_hpc.table.store import Store, Tiers
from conduit_hpc.units import readable_size

_UNCHECKED_BYTES = 1 << 20


def make_shard(
    spec: TableSpec, schema: Schema, tiers: Tiers, reader: Memory, identity: Identity, reserve: float = 0.25
) -> Shard:
    """Ragged values and final observations spill to the host rather than take a GPU's `reserve`."""
    reserved_bytes = 0
    if tiers[0][0].on_device and (spec.view or schema.ragged):
        free_bytes = tiers[0][0].get_free_bytes()
        reserved_bytes = int(reserve * free_bytes if reserve < 1 else reserve)
    kind = (
        EpisodeShard if spec.view else EpochShard if spec.epochs else QueueShard if spec.is_queue else Shard
    )
    return kind(
        spec,
        Store(schema, tiers, reader, episodic=spec.view is not None, reserved_bytes=reserved_bytes),
        identity,
    )


def metadata_size(spec: TableSpec, schema: Schema) -> int:
    """The most host memory that a row needs beside its record and its ragged values."""
    is_prioritized, has_census = (
        isinstance(spec.sampler, Prioritized),
        spec.view or spec.max_staleness is not None,
    )
    size = 8 + 11 * is_prioritized + 16 * len(schema.ragged)
    if has_census:
        size += 1 + 8 * is_prioritized
    return size + (24 + 16 * len(schema.ragged) if spec.view else 0)


def left_by(reserve: float, free: int) -> int:
    """The bytes that a reserve leaves. Below 1 it is a share, and otherwise it is bytes."""
    return max(int(free * (1 - reserve) if reserve < 1 else free - reserve), 0)


def tiers_that_fit(spec: TableSpec, schema: Schema, memory: Memory, reserve: float) -> Tiers:
    """As many rows as fit in `memory` beside the reserve, and the rest on the host."""
    capacity, size = spec.capacity, schema.record_size
    on_device = capacity if memory.on_device else 0
    if on_device * size > _UNCHECKED_BYTES or (on_device and reserve >= 1):
        on_device = min(left_by(reserve, memory.available()) // size, capacity)
    needed = (capacity - on_device) * size + capacity * metadata_size(spec, schema)
    if needed > _UNCHECKED_BYTES and needed > (free := HOST.available()):
        beside = (
            f" beside the {readable_size(on_device * size)} that fit on {memory.device}" * memory.on_device
        )
        raise ValueError(
            f"a capacity of {capacity:,} rows needs {readable_size(needed)} of cpu memory{beside}, "
            f"and {readable_size(free)} is free"
        )
    return [(memory, on_device), (HOST, capacity - on_device)]
