"""Addresses a table's rows by their position in a ring, as the frameworks' own buffers do."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.table.batch import Batch
from conduit_hpc.table.ids import NUMBER_MASK
from conduit_hpc.table.schema import Path, Row
from conduit_hpc.table.table import Table

Positions = NDArray[np.int64]

BLOCK_ROWS = 1024  # Bounds the temporary memory of a pass over many rows.


class Ring:
    """The row with write index `n` (counted as `table.inserted` is) has position `(n - origin) % capacity`.

    Positions below `filled_count` have been written. Callers pass no others to `read` and `update`.
    """

    def __init__(self, table: Table, origin: int = 0) -> None:
        self.table = table
        self.origin = origin
        self.capacity = table.capacity

    @property
    def filled_count(self) -> int:
        return min(self.table.inserted - self.origin, self.capacity)

    @property
    def cursor(self) -> int:
        """The position of the next row that is appended to the table."""
        return (self.table.inserted - self.origin) % self.capacity

    def clear(self) -> None:
        self.table.clear()
        self.origin = self.table.inserted

    def get_ids(self, positions: Positions) -> Any:
        oldest = max(self.table.inserted - self.capacity, self.origin)
        return self.table.get_ids((positions + (self.origin - oldest)) % self.capacity + oldest)

    def get_positions(self, ids: Positions) -> Positions:
        """The positions of these rows. In one process, an id's number is the row's write index."""
        return ((ids & NUMBER_MASK) - self.origin) % self.capacity

    def read(self, positions: Positions, field_names: tuple[str, ...] | None = None) -> Batch:
        """A copy of these rows. Raises IndexError if the table has removed any of them."""
        batch = self.table.get_ring_rows(positions, self.origin, fields=field_names)
        if len(self.table) < self.filled_count and len(batch.ids) != len(positions):
            raise IndexError(
                f"some of these rows have been removed by the sampler {self.table.sampler}, by max_staleness "
                "or by buffer.table.clear(): read the remaining rows with buffer.table.scan()"
            )
        return batch

    def update(self, positions: Positions, fields: Row) -> None:
        self.table.update(self.get_ids(positions), fields)

    def pad(self, filled_count: int, build_zeros: Callable[[int], Row]) -> None:
        """Append rows from `build_zeros(row_count)` until at least `filled_count` positions are written."""
        while (missing_count := filled_count - self.filled_count) > 0:
            self.table.extend(build_zeros(min(missing_count, BLOCK_ROWS)))


def get_leaf(nested: Any, path: Path) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def nest_leaves(leaves: dict[Path, Any], root: dict[str, Any] | None = None) -> dict[str, Any]:
    """Nested dicts with each value at its path. They are added to `root`, if it is given."""
    root = {} if root is None else root
    for path, value in leaves.items():
        level = root
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = value
    return root
