"""Fills a new shard from a saved table.

With the same shards as it was saved from, all is as it was. Otherwise the rows are dealt out again.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from conduit_hpc.table import ids
from conduit_hpc.table.census import COUNTED, DRAWABLE, STALE
from conduit_hpc.table.episodes import EpisodeShard
from conduit_hpc.table.queues import EpochShard, QueueShard
from conduit_hpc.table.rows import DEFAULT_PRIORITY, VERSION, Rows
from conduit_hpc.table.rules import Epochs, Fifo, Prioritized
from conduit_hpc.table.saving import dealing, relinking, settings
from conduit_hpc.table.saving.dealing import Run
from conduit_hpc.table.saving.rowsets import RowsReader
from conduit_hpc.table.saving.saved import SavedTable
from conduit_hpc.table.shard import Shard
from conduit_hpc.table.spec import TableSpec

LAYERS = 256


class Restored(NamedTuple):
    eras: list[ids.Era]
    backlog: list[Rows]  # this shard's part of what a queue has no room for yet


def restore(
    shard: Shard, spec: TableSpec, saved: SavedTable, capacities: Sequence[int], index: int, *, resumes: bool
) -> Restored:
    """Unless the table `resumes`, it takes only the rows and their priorities."""
    settings.check_alike(saved.settings, spec, shard.store.schema)
    return _Restoring(shard, spec, saved, capacities, index, resumes).run()


class _Restoring:
    def __init__(
        self,
        shard: Shard,
        spec: TableSpec,
        saved: SavedTable,
        capacities: Sequence[int],
        index: int,
        resumes: bool,
    ) -> None:
        self.shard, self.spec, self.saved, self.capacities, self.index = shard, spec, saved, capacities, index
        self.resumes, self._readers = resumes, dict[int, RowsReader]()
        self.sampler = settings.arguments(saved.settings)["sampler"]
        is_queue = spec.is_queue or isinstance(self.sampler, Fifo | Epochs)
        if resumes and is_queue and type(self.sampler) is not type(spec.sampler):
            raise ValueError(f"its sampler was {self.sampler}, and is now {spec.sampler}")
        self.is_exact = (
            resumes and saved.entry["capacities"] == list(capacities) and "runs" not in saved.entry
        )
        self.first = saved.shards[index]["first"] if self.is_exact else 0
        self.total = sum(saved.sizes)
        if self.total > spec.capacity and not (resumes and spec.is_queue):
            raise ValueError(f"it has {self.total:,} rows, and the capacity is {spec.capacity:,}")

    def run(self) -> Restored:
        shard, saved, steps, spare = self.shard, self.saved, None, list[Run]()
        if self.is_exact:
            runs = [Run(self.index, 0, self._reader(self.index).records.shape[0])]
            if runs[0].rows > shard.capacity:
                raise saved.archive(self.index).fault("a shard has more rows than its capacity")
            rows = np.arange(runs[0].rows if self.spec.view else 0)
            steps = relinking.Steps(np.full(len(rows), self.index), rows, rows < 0)
        elif self.spec.view:
            steps = relinking.deal_steps(saved, self.spec.view.reach, self.capacities, self.index)
            runs = dealing.runs_of(steps.sources, steps.rows)
        elif self.spec.is_queue:
            runs, spare = self._deal_queue()
        else:
            layers = dealing.layers_of(saved.sizes, self.capacities, self.index, LAYERS).items()
            runs = [
                Run(source, int(its[1][n]), int(its[2][n])) for n in range(LAYERS) for source, its in layers
            ]
        if not (self.resumes or shard.census):
            runs = self._exclude_stale_rows(runs)
        self._moves = list(self._cut(runs))
        shard.write_count = self.first + sum(run.rows for run in runs)
        shard.removed = self.first
        self._restore_records()
        if self.resumes and any(saved.has(source, "versions") for source in {run.source for run in runs}):
            shard.versions = self._fill("versions", shard.version_storage)
        if shard.census:
            self._fill("states", shard.census.states, COUNTED | DRAWABLE)
        if isinstance(shard, EpisodeShard) and steps and self.spec.view:
            relinking.relink(shard, saved, steps, self.first, self.spec.view.reach.behind)
        self._restore_counts()
        if shard.tree:
            self._restore_priorities()
        return Restored(self._restore_ids(), [rows for run in spare for rows in self._read(run)])

    def _deal_queue(self) -> tuple[list[Run], list[Run]]:
        """The shards hold the oldest rows, each a stretch of them in turn, and likewise the rest."""
        order = self.saved.entry.get(
            "runs", [(source, 0, rows) for source, rows in enumerate(self.saved.sizes)]
        )
        held = min(self.total, self.spec.capacity)
        first, second = (
            dealing.window(
                [Run(*run) for run in order],
                *(
                    start + edge
                    for edge in dealing.edges_of(rows, self.capacities)[self.index : self.index + 2]
                ),
            )
            for start, rows in [(0, held), (held, self.total - held)]
        )
        return first, second

    def _exclude_stale_rows(self, runs: Sequence[Run]) -> list[Run]:
        """A file still holds the rows that were dropped as stale, and only a census can hide them."""
        saved, fresh_runs = self.saved, list[Run]()
        is_stale = {
            source: saved.by_row(source, "states") == STALE
            for source in {run.source for run in runs}
            if saved.has(source, "states")
        }
        for run in runs:
            if run.source in is_stale:
                rows = run.start + np.flatnonzero(~is_stale[run.source][run.start : run.start + run.rows])
                fresh_runs += dealing.runs_of(np.full(len(rows), run.source), rows)
            else:
                fresh_runs.append(run)
        return fresh_runs

    def _cut(self, runs: Sequence[Run]) -> Iterator[tuple[Run, int]]:
        """Runs that each stay in one tier, with their slots."""
        serial = self.first
        for source, start, rows in runs:
            for slot, offset, count in self.shard.store.runs(serial, rows):
                yield Run(source, start + offset, count), slot
            serial += rows

    def _reader(self, source: int) -> RowsReader:
        if source not in self._readers:
            name = f"{self.saved.group}/rows"
            self._readers[source] = RowsReader(self.saved.archive(source), name, self.shard.store.schema)
        return self._readers[source]

    def _read(self, run: Run) -> Iterator[Rows]:
        reader, stop = self._reader(run.source), run.start + run.rows
        for start in range(run.start, stop, reader.block_rows):
            rows = reader.read(start, min(reader.block_rows, stop - start))
            if self.saved.has(run.source, "versions"):
                self.saved.column(run.source, "versions").read(start, rows.labels[VERSION])
            yield rows

    def _restore_records(self) -> None:
        store, serial = self.shard.store, self.first
        for run, slot in self._moves:
            if not store.schema.ragged and (records := store.on_host(slot, run.rows)) is not None:
                self._reader(run.source).records.read(run.start, records)
                continue
            for rows in self._read(run):
                serial += rows.size
                store.write(slot, rows, store.append_ragged(rows, serial, 0))
                slot += rows.size

    def _fill(self, name: str, by_slot: Any, default: float = 0) -> Any:
        for (source, start, count), slot in self._moves:
            if self.saved.has(source, name):
                self.saved.column(source, name).read(start, by_slot[slot : slot + count])
            else:
                by_slot[slot : slot + count] = default
        return by_slot

    def _restore_counts(self) -> None:
        shard, saved, index = self.shard, self.saved, self.index
        inserted, dropped = shard.write_count, 0
        if self.is_exact:
            its = saved.shards[index]
            inserted, dropped, shard.random[:] = its["inserted"], its["dropped"], its["random"]
        elif self.resumes:  # The limiter goes by the sum.
            edges = dealing.edges_of(
                saved.total("inserted") - max(self.total - self.spec.capacity, 0), self.capacities
            )
            inserted, dropped = edges[index + 1] - edges[index], saved.total("dropped") * (index == 0)
        shard.copies = shard.write_count - inserted
        if shard.census:
            shard.census.recount(
                shard.versions, saved.most("floor") * self.resumes, dropped, shard.write_count
            )
        if isinstance(shard, QueueShard):
            shard.resume(dropped)
        if isinstance(shard, EpochShard) and self.is_exact:
            shard.order = (saved.column(index, "rest_of_epoch").whole() + self.first) % shard.capacity

    def _restore_priorities(self) -> None:
        tree, was, now = self.shard.tree, self.sampler, self.spec.sampler
        assert tree and isinstance(now, Prioritized)
        leaves = self._fill("masses", tree.leaves(), DEFAULT_PRIORITY)
        for run, slot in self._moves:
            settings.convert_masses(leaves[slot : slot + run.rows], self.saved.most("highest"), was, now)
        used_slot_count = min(self.shard.write_count, self.shard.capacity)
        tree.rebuild(used_slot_count, self.saved.most("highest") or float(bool(self._moves)))

    def _restore_ids(self) -> list[ids.Era]:
        shard, saved, shards = self.shard, self.saved, len(self.capacities)
        eras = [ids.Era(*era) for era in saved.entry["eras"]] if self.resumes else []
        if not self.is_exact:
            eras.append(ids.Era(-(-saved.most("issued") * self.resumes // shards) * shards, shards))
        inherited = np.empty(0, np.int64)
        keeps_ids = saved.shards[self.index]["inherits"] if self.is_exact else not self.spec.is_queue
        if self.resumes and keeps_ids:
            by_slot = self._fill("ids", np.empty(shard.capacity, np.int64))
            inherited = np.roll(by_slot, -(self.first % shard.capacity))[: shard.write_count - self.first]
        shard.names.inherit(eras[-1].base, self.first, inherited)
        return eras
