"""New values for some fields of some rows, validated and on their way to the shards that hold the rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory import HOST
from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.table.rows import Rows
from conduit_hpc.table.schema import Row, Schema, flatten

_ID, _REWARD, _RAGGED_SIZES = range(3)  # the rows of its labels. _REWARD holds float64 bits.


class FieldUpdate(NamedTuple):
    """`rows` has a column for each of the schema's `field_indices`. No id occurs twice."""

    field_indices: tuple[int, ...]
    rows: Rows
    has_rewards: bool  # whether it changes a reward that n-step returns are summed from

    @property
    def ids(self) -> Int64s:
        return self.rows.labels[_ID]

    @property
    def rewards(self) -> Floats:
        return self.rows.labels[_REWARD].view(np.float64)

    def select(self, is_selected: NDArray[np.bool_]) -> "FieldUpdate":
        """A copy of some of its rows, of which there must be at least one."""
        return self._replace(rows=self.rows.select(is_selected))

    def move_to_host(self) -> "FieldUpdate":
        """The same update in NumPy arrays."""
        return self._replace(rows=self.rows.within_reach_of(HOST.device))


def build_field_update(schema: Schema, ids: Int64s, fields: Row, sums_rewards: bool) -> FieldUpdate:
    """Validate `fields`, which has one value for each id. Of duplicate ids, the last wins."""
    index_by_path = {field.path: index for index, field in enumerate(schema.fields)}
    paths = [path for path, _ in flatten(fields)]
    if unknown_paths := [path for path in paths if path not in index_by_path]:
        field_names = ", ".join(field.name for field in schema.fields)
        raise ValueError(f"field '{'.'.join(unknown_paths[0])}' is unknown (the table holds {field_names})")
    field_indices = tuple(index_by_path[path] for path in paths)
    updated_schema = Schema([schema.fields[index] for index in field_indices])
    columns, flats, sizes = updated_schema.conform(fields, batched=True)
    if len(columns[0]) != len(ids):
        raise ValueError(f"got {len(columns[0])} rows of fields for {len(ids)} ids")

    labels = np.zeros((_RAGGED_SIZES + len(flats), len(ids)), np.int64)
    labels[_ID] = ids
    if flats:
        labels[_RAGGED_SIZES:] = sizes
    has_rewards = sums_rewards and ("reward",) in paths
    if has_rewards:
        index = paths.index(("reward",))
        labels[_REWARD].view(np.float64)[:] = updated_schema.fields[index].numbers(columns[index]).ravel()
    update = FieldUpdate(
        field_indices=field_indices, rows=Rows(columns, flats, labels), has_rewards=has_rewards
    )

    is_last = np.zeros(len(ids), bool)
    is_last[::-1][np.unique(ids[::-1], return_index=True)[1]] = True
    return update if is_last.all() else update.select(is_last)
