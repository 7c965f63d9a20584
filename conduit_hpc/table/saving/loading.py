"""A table's `load`: fills its shards from a saved table, or from another library's data set."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from conduit_hpc.memory.base import Int64s
from conduit_hpc.table.finals import Finals
from conduit_hpc.table.recipe import rewards_are_summed
from conduit_hpc.table.rows import (
    CONTEXT,
    FINAL,
    POSITION_SHIFT,
    REWARD,
    STEP,
    TERMINATED,
    UNLINKED,
    Rows,
    label_lines,
    labels_of,
)
from conduit_hpc.table.saving import datasets, dealing, formats
from conduit_hpc.table.saving.restoring import restore
from conduit_hpc.table.saving.saved import FOLDER, MANIFEST, Checkpoint, SavedTable
from conduit_hpc.table.saving.trajectory import Source, Trajectory
from conduit_hpc.table.schema import mapped
from conduit_hpc.table.shard import NO_PRIORITIES, Shard
from conduit_hpc.table.spec import TableSpec

CHUNK_BYTES = 8 << 20
SOURCE = -1  # as a client's number


@contextmanager
def _open_data(name: str | os.PathLike[str], table: str | None) -> Iterator[SavedTable | list[Source]]:
    """Errors in the block are reported as errors in the data, with its name."""
    path = datasets.find_file(Path(name).expanduser())
    try:
        if _is_saved_table(path):
            with closing(Checkpoint(path)) as checkpoint:
                yield checkpoint.table(table if len(checkpoint.manifest["tables"]) > 1 else None)
        else:
            with datasets.open_file(path) as file:
                yield datasets.list_sources(file, path)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"cannot load '{name}': there is no '{error.filename or path}'") from None
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load '{name}': {error}") from None


def _is_saved_table(path: Path) -> bool:
    """False for another library's HDF5 file. Raises ValueError for a known format that is neither."""
    if not stat.S_ISREG(path.stat().st_mode):
        if not (path / MANIFEST).exists() and not (path / FOLDER).exists():
            formats.check_format(path)
        return True
    try:
        with datasets.open_file(path) as file:
            return "header" in file
    except OSError as error:
        formats.check_format(path)
        raise ValueError(f"it is corrupt, or its format is unknown and not HDF5: {error}") from None


def fields_in(
    path: str | os.PathLike[str], has_view: bool, table: str | None = None
) -> dict[str, Any] | None:
    with _open_data(path, table) as data:
        if isinstance(data, SavedTable):
            return data.settings["fields"]
        return datasets.derive_fields(data, has_view)


def load(
    path: str | os.PathLike[str],
    shard: Shard,
    spec: TableSpec,
    capacities: Sequence[int],
    index: int,
    table: str | None = None,
) -> None:
    """Each shard reads its own share."""
    with _open_data(path, table) as data:
        if isinstance(data, SavedTable):
            restore(shard, spec, data, capacities, index, resumes=False)
            return
        schema = shard.store.schema
        fields = schema.nest(schema.fields)
        trajectories = [*filter(len, (Trajectory(source, fields, spec.view is not None) for source in data))]
        runs = [dealing.Run(number, 0, len(trajectory)) for number, trajectory in enumerate(trajectories)]
        if not (step_count := sum(run.rows for run in runs)):
            raise ValueError("its episodes have no complete step")
        if step_count > spec.capacity:
            raise ValueError(f"it has {step_count:,} steps, and the capacity is {spec.capacity:,}")
        chunk_rows = max(CHUNK_BYTES // schema.row_size, 1)
        share = dealing.edges_of(step_count, capacities)[index : index + 2]
        for number, first, count in dealing.window(runs, *share):
            loader = _TrajectoryLoader(shard, trajectories[number], spec)
            loader.write_overlap(first)
            for start in range(first, first + count, chunk_rows):
                loader.write_steps(start, min(start + chunk_rows, first + count))


class _TrajectoryLoader:
    def __init__(self, shard: Shard, trajectory: Trajectory, spec: TableSpec) -> None:
        self._shard = shard
        self._trajectory = trajectory
        self._spec = spec
        self._schema = shard.store.schema
        if spec.view:
            self._terminated = trajectory.terminated
            self._ends = trajectory.find_episode_ends()
            steps = np.arange(len(trajectory))
            self._positions = steps - np.maximum.accumulate(np.where(np.roll(self._ends, 1), steps, 0))

    def write_overlap(self, first: int) -> None:
        """A share that starts within an episode needs copies of the steps before it."""
        if (view := self._spec.view) and (count := min(view.reach.overlap, int(self._positions[first]))):
            rows = self._build_rows(self._trajectory.read_steps(first - count, first), first - count)
            rows.labels[STEP] |= CONTEXT
            rows.labels[STEP, 0] |= UNLINKED
            self._shard.write(rows, SOURCE)

    def write_steps(self, start: int, stop: int) -> None:
        rows = self._build_rows(self._trajectory.read_steps(start, stop), start)
        if not self._spec.view:
            self._shard.write(rows)
            return
        last_indices = np.flatnonzero(self._ends[start:stop])
        written_count = 0
        for last, final_row in zip(
            last_indices.tolist(), self._build_finals(start + last_indices), strict=True
        ):
            self._shard.write(rows.part(written_count, last + 1 - written_count), SOURCE)
            self._shard.write(final_row, SOURCE)
            written_count = last + 1
        if written_count < rows.size:
            self._shard.write(rows.part(written_count, rows.size - written_count), SOURCE)

    def _build_finals(self, last_steps: Int64s) -> Iterator[Rows]:
        """The row with the final observation after each of these steps."""
        if not len(last_steps):
            return
        labels = self._build_labels(self._positions[last_steps] + 1)
        labels[STEP] |= np.where(self._terminated[last_steps], FINAL | TERMINATED, FINAL)
        final_obs, finals = self._trajectory.read_next_obs(last_steps), Finals(self._schema)
        for index in range(len(last_steps)):
            yield finals.rows(mapped(itemgetter(index), final_obs), None, labels[:, index : index + 1].copy())

    def _build_rows(self, steps: dict[str, Any], start: int) -> Rows:
        schema = self._schema
        columns, flats, sizes = schema.conform(steps, batched=True)
        row_count = len(columns[0])
        if self._spec.view:
            labels = self._build_labels(self._positions[start : start + row_count])
        else:
            labels = labels_of(label_lines(False, len(flats)), row_count, NO_PRIORITIES, 0)
        if rewards_are_summed(self._spec):
            index = [field.path for field in schema.fields].index(("reward",))
            labels[REWARD].view(np.float64)[:] = schema.fields[index].numbers(columns[index]).ravel()
        if flats:
            labels[-len(flats) :] = sizes
        return Rows(columns, flats, labels)

    def _build_labels(self, positions: Int64s) -> Int64s:
        labels = labels_of(label_lines(True, len(self._schema.ragged)), len(positions), NO_PRIORITIES, 0)
        labels[STEP] = positions << POSITION_SHIFT
        labels[REWARD:] = 0  # and the ragged sizes
        return labels
