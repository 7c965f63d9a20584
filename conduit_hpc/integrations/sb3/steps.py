"""The replay buffer's storage: `step_count` steps of `env_count` environments, one table row for each."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.integrations.ring import BLOCK_ROWS, Positions, Ring, get_leaf, nest_leaves
from conduit_hpc.integrations.sb3.arrays import RingArray, RingArrayDict
from conduit_hpc.table.schema import Path, flatten, mapped
from conduit_hpc.table.table import Table


class StepStorage:
    """`zero_row` has each field's shape and dtype. Positions that were never written read as zeros.

    Without a `next_obs` field, a step's next observations are the following step's `obs`. The newest are kept
    in `pending_obs`, which takes precedence over the table, so that adding a step remains a single write.
    """

    def __init__(self, zero_row: dict[str, Any], step_count: int, env_count: int, device: str) -> None:
        self.zero_row = zero_row
        self.step_count = step_count
        self.env_count = env_count
        self.device = device
        self.pending_step: int | None = None
        self.pending_obs = self._build_zeros(env_count)["obs"]
        self._has_next_obs = "next_obs" in zero_row
        fields = mapped(lambda zero: {"shape": zero.shape, "dtype": zero.dtype}, zero_row)
        self.ring = Ring(Table(step_count * env_count, fields=fields, device=device))

    def clear(self) -> None:
        self.ring.clear()
        self.pending_step = None

    def write_step(self, step: int, rows: dict[str, Any], next_obs: Any) -> None:
        if self._has_next_obs:
            rows["next_obs"] = next_obs
        elif self.pending_step != step and self.pending_step is not None:
            self._update(self._get_positions(np.array([self.pending_step])), {"obs": self.pending_obs})
        ring = self.ring
        if (ring.table.inserted - ring.origin) % ring.capacity == step * self.env_count:  # the ring's cursor
            ring.table.extend(rows)
        else:  # The caller has assigned `pos`, or array elements beyond it.
            self._update(self._get_positions(np.array([step])), rows)
        if not self._has_next_obs:
            self.pending_obs = next_obs.copy() if type(next_obs) is np.ndarray else mapped(np.array, next_obs)
            self.pending_step = (step + 1) % self.step_count

    def read(self, positions: Positions, field_names: tuple[str, ...] | None = None) -> dict[str, Any]:
        """Tensors on the table's device. A position is `step * env_count + env_index`."""
        ring = self.ring
        if ring.filled_count == ring.capacity or positions.max(initial=0) < ring.filled_count:
            rows: dict[str, Any] = ring.read(positions, field_names)
        else:
            rows = self._read_with_zeros(positions, field_names or tuple(self.zero_row))
        if self.pending_step is not None and "obs" in rows:
            env_indices = positions - self.pending_step * self.env_count
            (indices,) = (env_indices.view(np.uint64) < self.env_count).nonzero()  # Negative ones are large.
            if indices.size:
                pending = mapped(lambda values: values[env_indices[indices]], self.pending_obs)
                _assign_rows(rows["obs"], indices, pending)
        return rows

    def get_array(self, name: str) -> RingArray | RingArrayDict:
        """The field with the axes `[step_count, env_count, ...]`."""
        if isinstance(zero := self.zero_row[name], dict):
            return RingArrayDict({key: self._create_array((name, key)) for key in zero})
        return self._create_array((name,))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ring": (self.ring.table.to_bytes(), self.ring.origin)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        content, origin = state["ring"]
        vars(self).update(state, ring=Ring(Table.from_bytes(content, device=state["device"]), origin))

    def import_version_1(self, table: Table) -> None:
        """Copy the rows of a table that has no `timeout` field, as its `done` already excludes timeouts."""
        self.ring.origin = len(table) - table.inserted
        for rows in table.scan(BLOCK_ROWS):
            self.ring.table.extend(rows | {"timeout": torch.zeros_like(rows["reward"])})

    def _create_array(self, path: Path) -> RingArray:
        zero = get_leaf(self.zero_row, path)
        return RingArray(
            shape=(self.step_count, self.env_count, *zero.shape),
            dtype=zero.dtype,
            read_steps=partial(self._read_steps, path),
            write_steps=partial(self._write_steps, path),
        )

    def _read_steps(self, path: Path, steps: Positions) -> NDArray[Any]:
        column = get_leaf(self.read(self._get_positions(steps), path[:1]), path).numpy(force=True)
        return column.reshape(len(steps), self.env_count, *column.shape[1:])

    def _write_steps(self, path: Path, steps: Positions, values: NDArray[Any]) -> None:
        if path[0] == "obs" and (is_pending := steps == self.pending_step).any():
            get_leaf({"obs": self.pending_obs}, path)[...] = values[is_pending][0]
        positions = self._get_positions(steps)
        column = values.reshape(len(positions), *values.shape[2:])
        # Zeros at unwritten positions change nothing, and padding the table would move its cursor.
        is_needed = positions < self.ring.filled_count
        is_needed[~is_needed] = column[~is_needed].any(axis=tuple(range(1, column.ndim)))
        if is_needed.any():
            self._update(positions[is_needed], nest_leaves({path: column[is_needed]}))

    def _update(self, positions: Positions, fields: dict[str, Any]) -> None:
        last_step = int(positions.max()) // self.env_count
        self.ring.pad((last_step + 1) * self.env_count, self._build_zeros)
        self.ring.update(positions, fields)

    def _read_with_zeros(self, positions: Positions, field_names: tuple[str, ...]) -> dict[str, Any]:
        zeros = self._build_zeros(len(positions), field_names)
        rows = mapped(partial(torch.as_tensor, device=self.ring.table.device), zeros)
        if (indices := np.flatnonzero(positions < self.ring.filled_count)).size:
            _assign_rows(rows, indices, self.ring.read(positions[indices], field_names))
        return rows

    def _build_zeros(self, row_count: int, field_names: tuple[str, ...] | None = None) -> dict[str, Any]:
        zero_row = {name: self.zero_row[name] for name in field_names or self.zero_row}
        return mapped(lambda zero: np.zeros((row_count, *zero.shape), zero.dtype), zero_row)

    def _get_positions(self, steps: Positions) -> Positions:
        return (steps[:, None] * self.env_count + np.arange(self.env_count)).ravel()


def _assign_rows(targets: Any, indices: Positions, sources: Any) -> None:
    for path, target in flatten(targets) if isinstance(targets, dict) else [((), targets)]:
        source = torch.as_tensor(get_leaf(sources, path), device=target.device)
        # As bytes, because torch cannot assign by index to unsigned dtypes wider than 8 bits.
        target.view(len(target), -1).view(torch.uint8)[indices] = source.reshape(len(indices), -1).view(
            torch.uint8
        )
