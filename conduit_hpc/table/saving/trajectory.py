"""Reads a run of consecutive steps from another library's file, as transitions with their episode ends."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.table.saving.columns import Column, ImagePredicate, Selection, open_columns
from conduit_hpc.table.schema import flatten, mapped

Bools = NDArray[np.bool_]

SCAN_BYTES = 32 << 20  # of one dataset at a time
_DATASET_FIELDS = ("obs", "action", "reward", "next_obs", "info")


class Source(NamedTuple):
    """Where a format keeps each field, by name in `group`. The datasets need not exist."""

    group: Any
    obs: str | Mapping[str, str]  # It may have an extra row, which the last step led to.
    action: str
    reward: str
    terminated: str  # a flag for each step, or one flag for the last
    truncated: str | None = None
    episode_ends: str | None = None  # true where an episode is terminated or truncated
    next_obs: str | None = None
    info: str | None = None  # It may have an extra first row, from the reset.
    is_one_episode: bool = True  # Otherwise the row after an episode's end belongs to another.
    lacks_truncations: bool = False
    may_hold_images: ImagePredicate | None = None


class Trajectory:
    """The selected fields of a `Source`. It holds no open dataset, since each may cache many chunks.

    Where the table needs a next observation that the file lacks, it is zeros after a termination. After a
    truncation, the last step is left out, and serves only as the next observation of the step before it.
    """

    def __init__(self, source: Source, fields: Mapping[str, Selection], has_view: bool) -> None:
        self._source = source
        self._field_names = list(fields)
        self._fields = {**fields, "next_obs": fields["obs"]} if has_view else fields
        self._row_count = row_count = self._count_rows()
        self._stores_next_obs = self._check_stores_next_obs()
        self._lacks_successor = np.zeros(row_count, bool)
        self._terminated = self._truncated = np.zeros(row_count, bool)
        derives_next_obs = "next_obs" in self._fields and not self._stores_next_obs
        needs_truncations = has_view or derives_next_obs or "truncated" in self._fields
        if row_count and (needs_truncations or "terminated" in self._fields):
            if not source.is_one_episode and source.terminated not in source.group:
                raise ValueError(f"it has no `{source.terminated}`, so nothing tells where episodes end")
            self._terminated = self._read_flags(source.terminated)
        if row_count and needs_truncations:
            self._truncated = self._read_truncations()
        is_left_out = np.zeros(row_count, bool)
        if row_count and derives_next_obs:
            self._lacks_successor = self._find_missing_successors()
            is_left_out = self._lacks_successor & ~self._terminated
            self._truncated[:-1] |= is_left_out[1:] & ~self._terminated[:-1]
        self._rows = (~is_left_out).nonzero()[0]

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def terminated(self) -> Bools:
        return self._terminated[self._rows]

    def find_episode_ends(self) -> Bools:
        """A view takes `next_obs` from the next step, so an episode also ends where the file's differs."""
        ends = self._terminated | self._truncated
        if self._stores_next_obs and not self._source.lacks_truncations:
            ends |= self._find_discontinuities(self._fields["next_obs"])
        return ends[self._rows]

    def read_steps(self, start: int, stop: int) -> dict[str, Any]:
        rows = self._rows[start:stop]
        return {name: self._read_field(name, rows) for name in self._field_names}

    def read_next_obs(self, steps: NDArray[np.intp]) -> Any:
        """The next observations of these ascending steps, which lie within one chunk."""
        return self._read_field("next_obs", self._rows[steps])

    def _read_field(self, name: str, rows: NDArray[np.intp]) -> Any:
        if name in ("terminated", "truncated"):
            return (self._terminated if name == "terminated" else self._truncated)[rows]
        if name == "next_obs" and not self._stores_next_obs:
            columns = self._open_required(name, "obs")
            return mapped(lambda column: self._read_successors(column, rows), columns)

        def read_column(column: Column) -> Any:
            self._check_length(column, may_have_extra_row=name in ("obs", "info"))
            values = _read_rows(column, rows + (len(column) - self._row_count if name == "info" else 0))
            return values.reshape(-1) if name == "reward" and values.shape[1:] == (1,) else values

        return mapped(read_column, self._open_required(name, name))

    def _read_successors(self, column: Column, rows: NDArray[np.intp]) -> Any:
        self._check_length(column, may_have_extra_row=True)
        values = _read_rows(column, np.minimum(rows + 1, len(column) - 1))
        column.clear_rows(values, self._lacks_successor[rows])
        return values

    def _open_required(self, field_name: str, source_name: str) -> Any:
        selection = self._fields[field_name]
        columns = open_field(self._source, source_name, selection)
        if missing_names := _list_missing(field_name, selection, columns):
            names = [name for name in _DATASET_FIELDS if _has_field(self._source, name)]
            if source_name in names:  # Its members differ.
                names = [*_list_leaves(field_name, open_field(self._source, source_name, None))]
            raise ValueError(
                f"field '{missing_names[0]}' is missing: {self._source.group.name} has {', '.join(names)}. "
                "Declare `fields` without it"
            )
        return columns

    def _count_rows(self) -> int:
        """From the selected fields if possible, since the others may be absent or incomplete."""
        names = sorted(("reward", "action"), key=lambda name: name not in self._fields)
        for name in (*names, "next_obs", "obs"):
            if columns := _list_leaves(name, open_field(self._source, name, self._fields.get(name))):
                return len(next(iter(columns.values())))
        return 0

    def _check_stores_next_obs(self) -> bool:
        if "next_obs" not in self._fields:
            return False
        selection = self._fields["next_obs"]
        stored = _list_leaves("obs", open_field(self._source, "next_obs", selection))
        return bool(stored) and stored.keys() >= self._open_observations("obs", selection).keys()

    def _open_observations(self, name: str, selection: Selection) -> dict[str, Column]:
        return _list_leaves("obs", open_field(self._source, name, selection))

    def _check_length(self, column: Column, may_have_extra_row: bool = False) -> None:
        name, row_count = column.dataset.name, self._row_count
        if len(column) < row_count:
            raise ValueError(f"{name} has only {len(column):,} rows, for {row_count:,} steps")
        if len(column) > (row_count + 1 if may_have_extra_row else row_count):
            raise ValueError(f"{name} has {len(column):,} rows, for only {row_count:,} steps")

    def _read_flags(self, name: str | None) -> Bools:
        flags = np.zeros(self._row_count, bool)
        if name is None or name not in self._source.group:
            return flags
        dataset = self._source.group[name]
        if dataset.shape:
            self._check_length(Column(dataset, None, None))
            return dataset[:].reshape(self._row_count) != 0
        flags[-1] = dataset[()]
        return flags

    def _read_truncations(self) -> Bools:
        source = self._source
        ends = self._read_flags(source.episode_ends)
        if source.lacks_truncations:  # A step was truncated if the next starts from another observation.
            if not self._open_observations("next_obs", None):
                raise ValueError(
                    "with neither `timeouts` nor `next_observations`, nothing tells where episodes were "
                    "truncated: add `timeouts`, all false if none was"
                )
            ends = self._find_discontinuities(None)
        ends[-1] = True
        return self._read_flags(source.truncated) | (ends & ~self._terminated)

    def _find_missing_successors(self) -> Bools:
        is_missing = np.zeros(self._row_count, bool)
        if not self._source.is_one_episode:
            is_missing = self._terminated | self._truncated
        columns = self._open_observations("obs", self._fields["next_obs"])
        is_missing[-1] = any(len(column) <= self._row_count for column in columns.values())
        return is_missing

    def _find_discontinuities(self, selection: Selection) -> Bools:
        """The steps whose stored next observation is not the following step's observation."""
        differs = np.zeros(self._row_count, bool)
        next_columns = self._open_observations("next_obs", selection)
        for name, column in self._open_observations("obs", selection).items():
            if name not in next_columns:
                continue
            self._check_length(column, may_have_extra_row=True)
            self._check_length(next_columns[name])
            chunk_rows = max(SCAN_BYTES // max(column.read_rows(0, 1).nbytes, 1), 1)
            for start in range(0, self._row_count - 1, chunk_rows):
                stop = min(start + chunk_rows, self._row_count - 1)
                differs[start:stop] |= ~_compare_rows(
                    next_columns[name].read_rows(start, stop), column.read_rows(start + 1, stop + 1)
                )
        return differs


def open_field(source: Source, name: str, selection: Selection) -> Any:
    """The nested columns of field `name`, or None if the file has none."""
    if name not in _DATASET_FIELDS or (path := getattr(source, name)) is None:
        return None
    return open_columns(source.group, path, selection, None if name == "info" else source.may_hold_images)


def _has_field(source: Source, name: str) -> bool:
    path = getattr(source, name)
    return path in source.group if isinstance(path, str) else path is not None


def _list_leaves(name: str, tree: Any) -> dict[str, Any]:
    """The leaves of a field by their dotted names."""
    return {} if tree is None else {".".join(path): leaf for path, leaf in flatten({name: tree})}


def _list_missing(name: str, selection: Selection, columns: Any) -> list[str]:
    available_names = _list_leaves(name, columns)
    return [leaf_name for leaf_name in _list_leaves(name, selection) if leaf_name not in available_names]


def _read_rows(column: Column, rows: NDArray[np.intp]) -> NDArray[Any]:
    return column.read_rows(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]


def _compare_rows(first: NDArray[Any], second: NDArray[Any]) -> Bools:
    """Whether rows are equal, in the narrower precision if their float types differ."""
    if first.dtype == object:
        return np.array([np.array_equal(left, right) for left, right in zip(first, second, strict=True)])
    if first.dtype.kind == second.dtype.kind == "f":
        dtype = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
        is_equal = (first.astype(dtype) == second.astype(dtype)) | (np.isnan(first) & np.isnan(second))
    else:
        is_equal = first == second
    return is_equal.all(tuple(range(1, is_equal.ndim)))
