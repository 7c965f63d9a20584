"""Checked rows on their way into a shard, with the labels that travel beside them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.memory.host import HOST, address_of
from conduit_hpc.table.field import Array

# Labels are an int64 matrix with a column for each row. PRIORITY and REWARD hold float64 bits. Only the
# steps of episodes have STEP and REWARD. The last lines are the bytes that the row has in each ragged field.
PRIORITY, VERSION, STEP, REWARD = range(4)
DEFAULT_PRIORITY = -1.0  # Stands for the highest so far.

# STEP is `position in the episode << 28 | stream << 8 | flags`. A stream is one environment of one writer.
POSITION_SHIFT, STREAM_SHIFT, MAX_STREAMS = 28, 8, 1 << 20
FINAL = 1  # no step, but the observation after an episode's last
TERMINATED = 2
BLANK = 4  # a final observation that the writer did not give
CONTEXT = 8  # a copy of a step that another shard has, which this one's windows need too
UNLINKED = 16  # the first of a stream's context


def stream_of(step: Any) -> Any:
    return (step >> STREAM_SHIFT) & (MAX_STREAMS - 1)


def label_lines(episodic: bool, ragged_fields: int) -> int:
    return (4 if episodic else 2) + ragged_fields


def labels_of(lines: int, count: int, priorities: Floats, version: int) -> Int64s:
    """Labels with their first two lines filled in. Empty `priorities` are all the default."""
    labels = np.empty((lines, count), np.int64)
    labels[PRIORITY].view(np.float64)[:] = priorities if len(priorities) else DEFAULT_PRIORITY
    labels[VERSION] = version
    return labels


def address(array: Array) -> int:
    return address_of(array) if isinstance(array, np.ndarray) else array.data_ptr()


def as_bytes(column: Array) -> Any:
    """A contiguous column, with a line of bytes for each of its rows. It must have some."""
    if isinstance(column, np.ndarray):
        return column.reshape(len(column), -1).view(np.uint8)
    return column.detach().as_strided([column.numel()], [1]).view(torch.uint8).view(len(column), -1)


def moved(array: Array, device: torch.device) -> Array:
    """Bytes as a NumPy array on the host, or as a tensor on a GPU."""
    if device == HOST.device:
        return array if isinstance(array, np.ndarray) else array.cpu().numpy()
    return (torch.from_numpy(array.copy()) if isinstance(array, np.ndarray) else array).to(device)


def take(array: Array, chosen: NDArray[Any]) -> Array:
    """The rows at these indices."""
    if isinstance(array, np.ndarray):
        return array.take(chosen, 0)
    return as_bytes(array)[torch.from_numpy(chosen).to(array.device)]


class Rows(NamedTuple):
    columns: list[Array]  # one for each field or, if `packed`, a single one of whole records
    flats: list[Array]  # for each ragged field, the bytes of all rows, end to end
    labels: Int64s
    packed: bool = False

    @property
    def size(self) -> int:
        return self.labels.shape[1]

    @property
    def priorities(self) -> Floats:
        return self.labels[PRIORITY].view(np.float64)

    @property
    def ragged_sizes(self) -> Int64s:
        return self.labels[len(self.labels) - len(self.flats) :]

    def part(self, first: int, count: int) -> "Rows":
        if count == self.size:
            return self
        flats = [
            flat[sizes[:first].sum() : sizes[: first + count].sum()]
            for flat, sizes in zip(self.flats, self.ragged_sizes, strict=True)
        ]
        columns = [column[first : first + count] for column in self.columns]
        return Rows(columns, flats, self.labels[:, first : first + count], self.packed)

    def select(self, wanted: NDArray[np.bool_]) -> "Rows":
        """A copy of the wanted rows."""
        chosen = wanted.nonzero()[0]
        flats = [
            take(flat, wanted.repeat(sizes).nonzero()[0]).reshape(-1) if len(flat) else flat
            for flat, sizes in zip(self.flats, self.ragged_sizes, strict=True)
        ]
        columns = [take(column, chosen) for column in self.columns]
        return Rows(columns, flats, self.labels.take(chosen, 1), self.packed)

    def within_reach_of(self, device: torch.device) -> "Rows":
        """The rows in one memory: the host's if all are there, and else that of `device`."""
        if {*map(type, self.columns), *map(type, self.flats)} == {np.ndarray}:
            return self
        columns = [
            column
            if isinstance(column, torch.Tensor) and column.device == device
            else moved(as_bytes(column), device)
            for column in self.columns
        ]
        return Rows(columns, [moved(flat, device) for flat in self.flats], self.labels, self.packed)


def joined(parts: Sequence[Rows]) -> Rows:
    """A copy of packed rows on the host, one part after the other."""
    columns, flats, labels, _ = zip(*parts, strict=True)
    return Rows(
        [np.concatenate([records for (records,) in columns])],
        [np.concatenate(field) for field in zip(*flats, strict=True)],
        np.concatenate(labels, 1),
        packed=True,
    )
