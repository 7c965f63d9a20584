"""Streams one shard into an archive, oldest row first."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from conduit_hpc.table.episodes import EpisodeShard
from conduit_hpc.table.links import NEXT, NONE, PREVIOUS
from conduit_hpc.table.queues import EpochShard
from conduit_hpc.table.rows import VERSION, Rows
from conduit_hpc.table.saving.archive import ArchiveWriter
from conduit_hpc.table.saving.rowsets import RowsWriter
from conduit_hpc.table.shard import Shard

ID_ROWS = 1 << 18  # at a time


def _chunks(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    return ((first, min(most, stop - first)) for first in range(start, stop, most))


def save_shard(
    archive: ArchiveWriter,
    group: str,
    shard: Shard,
    first: int,
    before: Sequence[Rows] = (),
    after: Sequence[Rows] = (),
) -> dict[str, Any]:
    """Saves the rows from serial `first` on, and returns the shard's summary.

    A queue's rows that are outside its ring go `before` or `after` them.
    """
    store, count = shard.store, shard.write_count - first
    runs = [slice(slot, slot + rows) for slot, _, rows in store.runs(first, count)]
    total = count + sum(rows.size for rows in (*before, *after))

    def save(name: str, by_slot: Any) -> None:
        column = archive.column(f"{group}/{name}", by_slot.dtype, count)
        for run in runs:
            column.append(by_slot[run])

    sizes = [
        np.empty((len(store.spans), 0), np.int64),
        *(rows.ragged_sizes for rows in before),
        *(store.spans[:, run, 1] for run in runs),
        *(rows.ragged_sizes for rows in after),
    ]
    writer = RowsWriter(archive, f"{group}/rows", store.schema, np.concatenate(sizes, 1))
    for rows in chain(before, _held(shard, runs, writer.block_rows), after):
        writer.append(rows)

    if before or after:
        held = [shard.versions[run] for run in runs] if len(shard.versions) else [np.zeros(count, np.int64)]
        parts = [*(rows.labels[VERSION] for rows in before), *held, *(rows.labels[VERSION] for rows in after)]
        archive.array(f"{group}/versions", np.concatenate(parts))
    else:
        if len(shard.versions):
            save("versions", shard.versions)
        ids = archive.column(f"{group}/ids", np.int64, count)
        for start, rows_now in _chunks(first, shard.write_count, ID_ROWS):
            ids.append(shard.names.of(np.arange(start, start + rows_now)))
    if shard.tree:
        save("masses", shard.tree.masses())
    if shard.census:
        save("states", shard.census.states)
    if isinstance(shard, EpisodeShard):
        _save_links(archive, group, shard, first)
    if isinstance(shard, EpochShard):
        archive.array(f"{group}/rest_of_epoch", (shard.order - first) % shard.capacity)
    return {
        "capacity": shard.capacity,
        "first": first,
        "rows": total,
        "inserted": shard.inserted,
        "dropped": shard.dropped,
        "issued": shard.names.issued(shard.write_count),
        "inherits": shard.names.inherits(shard.write_count),
        "floor": shard.census.floor if shard.census else 0,
        "highest": shard.tree.highest if shard.tree else 0,
        "streams": shard.streams if isinstance(shard, EpisodeShard) else 0,
        "random": shard.random.tolist(),
    }


def _held(shard: Shard, runs: Sequence[slice], most: int) -> Iterator[Rows]:
    """Records in host memory are written from where they lie."""
    for run in runs:
        records = shard.store.on_host(run.start, run.stop - run.start)
        if records is not None and not len(shard.store.spans):
            yield Rows([records], [], np.empty((0, len(records)), np.int64), packed=True)
        else:
            for slot, count in _chunks(run.start, run.stop, most):
                yield shard.read(np.arange(slot, slot + count))


def _save_links(archive: ArchiveWriter, group: str, shard: EpisodeShard, first: int) -> None:
    """Links are saved as row numbers."""
    store, rows = shard.store, np.arange(shard.write_count - first, dtype=np.int32)
    slots = (rows.astype(np.int64) + first) % shard.capacity
    links = shard.links[slots]
    after, before = (
        np.where(its < 0, its, (its - first % shard.capacity) % shard.capacity)
        for its in (links[:, NEXT], links[:, PREVIOUS])
    )
    archive.array(f"{group}/next", after)
    archive.array(f"{group}/previous", np.where(before < rows, before, NONE))  # or it has been evicted
    if shard.keeps_rewards:
        archive.array(f"{group}/rewards", links.view(np.float64)[:, 1])
    ended = np.flatnonzero((after < NONE) & (store.finals[slots] != 0))
    archive.array(f"{group}/ended", ended)
    places = shard.capacity + slots[ended]
    writer = RowsWriter(archive, f"{group}/finals", store.schema, store.spans[:, places, 1])
    for start, count in _chunks(0, len(places), writer.block_rows):
        writer.append(shard.read(places[start : start + count]))
