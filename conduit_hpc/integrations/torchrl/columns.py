"""The leaves of the stored TensorDicts, as columns that are addressed by ring position."""

from typing import Any

import numpy as np
import torch

from conduit_hpc.integrations.ring import BLOCK_ROWS, Positions, Ring, get_leaf, nest_leaves
from conduit_hpc.integrations.torchrl.structure import Leaves
from conduit_hpc.locks import retry_action, run_to_completion
from conduit_hpc.table.rules import Epochs, Fifo
from conduit_hpc.table.schema import Path, flatten
from conduit_hpc.table.table import Table

MAX_CACHED_ROW_BYTES = 64  # enough for flags, trajectory ids and versions


class Columns:
    """The tensors of the first write become the table's fields, which are then fixed.

    Non-tensor entries and keys that first appear later are `extras`, in arrays beside the table. A table
    that `may_wait` cannot share a lock with such arrays, so it has no extras, and strings become text fields.
    """

    def __init__(self, table: Table, origin: int = 0) -> None:
        self.table = table
        self.ring = Ring(table, origin)
        self.may_wait = table.limiter is not None or isinstance(table.sampler, Fifo | Epochs)
        self.may_remove_rows = self.may_wait or table._spec.max_staleness is not None
        self.extras: Leaves = {}
        self._cache: dict[Path, torch.Tensor] = {}  # small fields that a sampler has read for all rows
        self._empty_fields: Leaves = {}  # each field of the table without rows, or with one empty text
        self._find_fields()

    @property
    def paths(self) -> list[Path]:
        return [path for path in (*self._empty_fields, *self.extras) if path != ("index",)]

    def is_small(self, path: Path) -> bool:
        column = self.get_template(path)
        return (
            isinstance(column, torch.Tensor)
            and 0 < column.shape[1:].numel() * column.itemsize <= MAX_CACHED_ROW_BYTES
        )

    def get_template(self, path: Path) -> Any:
        """A column with the dtype and the row shape of this leaf."""
        return self.extras[path] if path in self.extras else self._empty_fields[path]

    def add_row(self, leaves: Leaves, priority: Any) -> None:
        if self._is_direct(leaves):
            self.table.add(nest_leaves(leaves), priority)
        else:
            self.append({path: value[None] for path, value in leaves.items()}, 1, priority)

    def append(self, leaves: Leaves, row_count: int, priorities: Any = None) -> None:
        """A key that `leaves` lacks gets zeros, or None if it is not a tensor."""
        if self._is_direct(leaves):
            return self.table.extend(nest_leaves(leaves), priorities)
        fields, extras = self._partition_leaves(leaves)
        for path in self._empty_fields.keys() - fields.keys():
            fields[path] = _build_blank(self._empty_fields[path], row_count)
        for path in self.extras.keys() - extras.keys():
            extras[path] = _build_blank(self.extras[path], row_count)
        start = self.ring.cursor
        positions: Positions | slice = slice(start, start + row_count)
        if start + row_count > self.ring.capacity:
            positions = np.arange(start, start + row_count) % self.ring.capacity
        inserted_count = self.table.inserted
        try:
            # A table needs at least one field.
            self.table.extend(nest_leaves(fields) or {"index": np.zeros(row_count, np.int64)}, priorities)
            self._write_beside_table(positions, fields, extras)
        except BaseException:
            if self.table.inserted != inserted_count:  # The table has committed its part of the rows.
                retry_action(self._write_beside_table, positions, fields, extras)
            raise

    def update(self, positions: Positions, leaves: Leaves) -> None:
        """A key that `leaves` lacks keeps its values. The positions may include unwritten ones."""
        fields, extras = self._partition_leaves(leaves)
        while (missing_count := int(positions.max()) + 1 - self.ring.filled_count) > 0:
            row_count = min(missing_count, BLOCK_ROWS)
            self.append({path: _build_blank(value, row_count) for path, value in leaves.items()}, row_count)

        def write_fields_and_extras() -> None:
            if fields:
                self.ring.update(positions, nest_leaves(fields))
            self._write_beside_table(positions, fields, extras)

        run_to_completion(write_fields_and_extras)

    def read(self, positions: Positions) -> dict[str, Any]:
        batch = self.ring.read(positions)
        return self.add_extras(batch, positions) if self.extras else batch

    def add_extras(self, batch: dict[str, Any], positions: Positions) -> dict[str, Any]:
        return nest_leaves({path: column[positions] for path, column in self.extras.items()}, batch)

    def read_column(self, path: Path, row_count: int) -> Any:
        """A copy of one leaf of the first `row_count` rows."""
        if path in self.extras:
            return self.extras[path][np.arange(row_count)]
        if not self.is_small(path):
            return get_leaf(self.ring.read(np.arange(row_count), path[:1]), path)
        return self.get_small_column(path)[:row_count].clone()

    def get_small_column(self, path: Path) -> torch.Tensor:
        """One small leaf at every position. It is kept up to date, and the caller must not change it."""
        if path in self.extras:
            return self.extras[path]
        if path not in self._cache:
            cached = _build_blank(self._empty_fields[path], self.ring.capacity)
            filled_count = self.ring.filled_count
            for start in range(0, filled_count, BLOCK_ROWS):
                stop = min(start + BLOCK_ROWS, filled_count)
                cached[start:stop] = get_leaf(self.ring.read(np.arange(start, stop), path[:1]), path)
            self._cache[path] = cached
        return self._cache[path]

    def get_state(self) -> dict[str, Any]:
        content = torch.from_numpy(np.frombuffer(self.table.to_bytes(), np.uint8).copy())
        extras = [
            (
                path,
                column.clone()
                if isinstance(column, torch.Tensor)
                else (column.shape, column.ravel().tolist()),
            )
            for path, column in self.extras.items()
        ]
        return {"table": content, "origin": self.ring.origin, "extras": extras}

    @classmethod
    def from_state(cls, state: dict[str, Any], table_options: dict[str, Any]) -> "Columns":
        options = {
            name: table_options[name] for name in table_options.keys() & {"transform", "device", "reserve"}
        }
        table = Table.from_bytes(state["table"].cpu().numpy().tobytes(), **options)
        columns = cls(table, state.get("origin", 0))
        for path, column in state.get("extras", ()):
            if isinstance(column, torch.Tensor):
                columns.extras[path] = column.to(table.device, copy=True)
            else:
                shape, values = column
                columns.extras[path] = np.fromiter(values, object, len(values)).reshape(shape)
        return columns

    def _find_fields(self) -> None:
        if schema := self.table._schema:
            empty_texts = {field.path: [field.text_type()] for field in schema.fields if field.text_type}
            self._empty_fields = dict(flatten(self.table.get([]))) | empty_texts

    def _is_direct(self, leaves: Leaves) -> bool:
        """Whether `leaves` can go to the table as they are."""
        return (
            leaves.keys() == self._empty_fields.keys()
            and not (self.extras or self._cache)
            and bool(leaves)
            and np.ndarray not in map(type, leaves.values())
        )

    def _partition_leaves(self, leaves: Leaves) -> tuple[Leaves, Leaves]:
        """The table's fields and the extras. The table validates the former, and this the latter."""
        fields: Leaves = {}
        extras: Leaves = {}
        for path, value in leaves.items():
            is_tensor = isinstance(value, torch.Tensor)
            if self.may_wait or path in self._empty_fields or (is_tensor and not self._empty_fields):
                fields[path] = value if is_tensor else value.tolist()
                continue
            column: Any = self.extras.get(path, value)
            if column.dtype != value.dtype or column.shape[1:] != value.shape[1:]:
                raise ValueError(
                    f"key {path} has dtype {value.dtype} and row shape {list(value.shape[1:])}, "
                    f"expected {column.dtype} and {list(column.shape[1:])}"
                )
            extras[path] = value
        return fields, extras

    def _write_beside_table(self, positions: Positions | slice, fields: Leaves, extras: Leaves) -> None:
        """`positions` is a slice if they are consecutive, which is several times faster. It is idempotent."""
        if not self._empty_fields:
            self._find_fields()
        for path, value in extras.items():
            if path not in self.extras:
                self.extras[path] = _build_blank(value, self.ring.capacity, self.table.device)
            _assign_rows(self.extras[path], positions, value)
        for path in self._cache.keys() & fields.keys():
            _assign_rows(self._cache[path], positions, fields[path])


def _assign_rows(column: Any, positions: Positions | slice, rows: Any) -> None:
    if isinstance(rows, torch.Tensor):
        rows = rows.detach().to(column)
    if isinstance(positions, slice):
        column[positions] = rows
    else:  # Of more rows than the capacity, the newest remain.
        column[positions[-len(column) :]] = rows[-len(column) :]


def _build_blank(template: Any, row_count: int, device: torch.device | None = None) -> Any:
    """Rows like those of `template` that hold zeros, None or empty text."""
    if isinstance(template, torch.Tensor):
        return template.new_zeros((row_count, *template.shape[1:]), device=device)
    if isinstance(template, list):
        return template * row_count
    return np.empty((row_count, *template.shape[1:]), object)
