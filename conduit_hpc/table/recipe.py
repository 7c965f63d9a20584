"""What a batch is made of: its fields, the copies that fill them, and the touches that finish it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from conduit_hpc.memory import Memory
from conduit_hpc.memory.base import INLINE, TARGET, Int64s, copy_of
from conduit_hpc.table import ragged
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.field import Field
from conduit_hpc.table.rules import Sequences, Transitions
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.spec import TableSpec
from conduit_hpc.table.transforms import apply_transform

Lengths = dict[str, torch.Tensor]


class RaggedColumn(NamedTuple):
    position: int  # among the batch's fields
    stored: int  # among the stored ragged fields
    line: int
    repeat: int
    axes: tuple[int, ...]  # between the batch's and the ragged one
    element: Field


def rewards_are_summed(spec: TableSpec) -> bool:
    return isinstance(spec.view, Transitions) and spec.view.n_step > 1


class Recipe:
    """`schema` has the fields of a batch as it is gathered: ragged ones are empty until `pad`.

    A script has `lines` lines, of which the first `listed_lines` are places.
    """

    def __init__(self, stored: Schema, spec: TableSpec) -> None:
        self._stored, self._transform = stored, spec.transform
        self._fields: list[Field] = []
        self._copies: list[list[int]] = []
        self.ragged: list[RaggedColumn] = []
        self.lines = self.listed_lines = 1
        self.has_wide_reward = False
        if spec.view is None:
            for index in range(len(stored.fields)):
                self._take(index, 0)
        elif isinstance(spec.view, Sequences):
            self._lay_out_sequences(spec.view.length)
        else:
            self._lay_out_transitions(spec.view.frame_stack, rewards_are_summed(spec))
        self.schema = Schema(self._fields)
        self.has_transform = spec.transform is not None
        self.needs_finish = self.has_transform or bool(self.ragged)
        self.ragged_size = sum(
            column.repeat * self._most(column) for column in self.ragged
        )  # of a row, at most

    def copies(self, targets: Sequence[int] | int) -> Int64s:
        """For the gather into one contiguous column for each field."""
        copies = np.array(self._copies)
        copies[:, TARGET] = targets
        return copies

    def pad(self, tensors: list[Any], spans: Sequence[Int64s], count: int, memory: Memory) -> Lengths:
        """Puts the ragged and text fields among the tensors, and returns the lengths of the ragged ones."""
        lengths = {}
        for column, column_spans in zip(self.ragged, spans, strict=True):
            index, element, axes = column.position, column.element, (count, *column.axes)
            if element.text_type:
                tensors[index] = ragged.read_text(memory, column_spans, axes, element.text_type)
            else:
                name = self._fields[index].name
                tensors[index], lengths[name] = ragged.padded(memory, column_spans, axes, element)
        return lengths

    def finish(self, batch: Batch, lengths: Lengths | None) -> Batch:
        """Applies the transform."""
        if lengths:
            batch.lengths = lengths
        return batch if self._transform is None else apply_transform(self._transform, batch)

    def longest(self, column: RaggedColumn) -> int:
        return self._most(column) // column.element.size

    def _most(self, column: RaggedColumn) -> int:
        return self._stored.fields[list(self._stored.ragged)[column.stored]].size

    def _lay_out_transitions(self, frames: int, is_summed: bool) -> None:
        observed, others = self._split(reserved={"next_obs", "discount"})
        axes = (frames,) if frames > 1 else ()
        self.listed_lines, self.lines = 2 * frames + 1, 2 * frames + 3
        for index in observed:
            self._take(index, 0, axes)
        reward = next((index for index in others if self._stored.fields[index].path == ("reward",)), None)
        if reward is None:
            raise ValueError("Transitions needs a field 'reward'")
        for index in others:
            field = self._stored.fields[index]
            if index != reward or not is_summed:
                self._take(index, 2 * frames if axes else 0)
                continue
            if field.ragged or field.size != field.dtype.itemsize or field.dtype.is_complex:
                raise ValueError(f"with n_step above 1, the reward is one real number, not {field}")
            self.has_wide_reward = field.dtype == torch.float64
            dtype = torch.float64 if self.has_wide_reward else torch.float32
            self._compute(Field(field.path, field.shape, dtype), 2 * frames + 1)
        for index in observed:
            self._take(index, frames, axes, "next_obs")
        self._compute(Field(("discount",), (), torch.float32), 2 * frames + 2)

    def _lay_out_sequences(self, length: int) -> None:
        flags = ("mask", "terminated", "truncated")
        observed, others = self._split(reserved=set(flags))
        self.listed_lines, flag_lines = 2 * length + 1, -(-length // 8)
        self.lines = self.listed_lines + len(flags) * flag_lines
        for index in observed:
            self._take(index, 0, (length + 1,))
        for index in others:
            self._take(index, length + 1, (length,))
        for number, name in enumerate(flags):
            self._compute(Field((name,), (length,), torch.bool), self.listed_lines + number * flag_lines)

    def _split(self, reserved: set[str]) -> tuple[list[int], list[int]]:
        """The stored fields that are part of `obs`, and the others."""
        names = [field.path[0] for field in self._stored.fields]
        if "obs" not in names:
            raise ValueError("a table with a view needs a field 'obs'")
        if clash := reserved.intersection(names):
            raise ValueError(f"field '{min(clash)}' is made by the view, so a step cannot have it")
        observed = [index for index, name in enumerate(names) if name == "obs"]
        return observed, [index for index, name in enumerate(names) if name != "obs"]

    def _take(self, index: int, line: int, axes: tuple[int, ...] = (), name: str | None = None) -> None:
        """Adds a stored field, from the places at `line`."""
        stored, field, repeat = self._stored, self._stored.fixed[index], axes[0] if axes else 1
        if index in stored.ragged:
            place = list(stored.ragged).index(index)
            self.ragged.append(
                RaggedColumn(len(self._fields), place, line, repeat, axes, stored.ragged[index])
            )
        self._fields.append(
            Field((name or field.path[0], *field.path[1:]), (*axes, *field.shape), field.dtype)
        )
        self._copies.append(copy_of(field.size, stored.offsets[index], stored.record_size, 0, line, repeat))

    def _compute(self, field: Field, line: int) -> None:
        """Adds a field whose values are in the script."""
        self._fields.append(field)
        self._copies.append(copy_of(field.size, line, field.size, 0, INLINE))
