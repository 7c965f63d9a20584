"""The form in which a job's batches land. A finished batch may be smaller than its slot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch

from conduit_hpc.table import draws, text
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.field import Field
from conduit_hpc.table.recipe import Recipe
from conduit_hpc.table.schema import Path, Schema, flatten

# The lengths of ragged fields and the sizes of text values are delivered as fields under these keys.
_LENGTHS, _TEXT_SIZES = "\0lengths", "\0text_sizes"
_PLACEHOLDER_TEXT = b"0 "  # Repeated up to a field's limit, it has as many words as any real value.


def _leaves(batch: Batch) -> dict[Path, Any]:
    return dict(flatten(batch)) | {(_LENGTHS, name): lengths for name, lengths in batch.lengths.items()}


def _finish_trial_batch(recipe: Recipe, rows: int, device: str, placeholder: bytes) -> Batch:
    """Finishes the largest possible batch. Its numbers are zeros, and its text repeats `placeholder`."""
    columns: list[Any] = [
        torch.zeros((rows, *field.shape), dtype=field.dtype, device=device) for field in recipe.schema.fields
    ]
    lengths = {}
    for column in recipe.ragged:
        element, axes, longest = column.element, (rows, *column.axes), recipe.longest(column)
        if element.text_type:
            content = (placeholder * longest)[:longest]
            values = np.tile(np.frombuffer(content, np.uint8), math.prod(axes))
            columns[column.position] = text.decode_rows(
                element.text_type, values, np.full(axes, len(content))
            )
        else:
            shape = (*axes, longest, *element.shape)
            columns[column.position] = torch.zeros(shape, dtype=element.dtype, device=device)
            lengths[recipe.schema.fields[column.position].name] = torch.full(axes, longest, device=device)
    draw = np.ones((draws.BATCH_LINES, rows)).view(np.int64)
    draw[: draws.MASS] = 0
    batch = Batch.of(recipe.schema.nest(columns), draw, (rows, 1.0, 0.0, torch.device(device)))
    return recipe.finish(batch, lengths)


@dataclass(frozen=True)
class TextColumn:
    """Text is delivered as two tensors: its concatenated bytes at `path`, and the size of each value."""

    path: Path
    text_type: text.TextType
    axis_count: int

    def encode_in(self, leaves: dict[Path, Any], index: int) -> None:
        """Replaces the nested lists by their tensors. `index` is this column's among the text columns."""
        items = np.array(leaves[self.path], object)
        values, sizes = text.encode_rows(".".join(self.path), self.text_type, None, items.ravel(), True)
        shape = items.shape if items.size else (*items.shape, *[0] * (self.axis_count - items.ndim))
        leaves[self.path] = torch.from_numpy(values)
        leaves[_TEXT_SIZES, str(index)] = torch.from_numpy(np.array(sizes, np.int64).reshape(shape))

    def decode_in(self, batch: Batch, sizes: torch.Tensor) -> None:
        parent, key = reduce(getitem, self.path[:-1], batch), self.path[-1]
        parent[key] = text.decode_rows(self.text_type, parent[key].numpy(force=True), sizes.numpy(force=True))


@dataclass(frozen=True)
class Delivered:
    """`schema` has the most that a row of each field takes. `axes` counts the axes of each, if they vary."""

    schema: Schema
    axes: tuple[int, ...] = ()
    text_columns: tuple[TextColumn, ...] = ()

    @classmethod
    def of(cls, recipe: Recipe, rows: int, device: str) -> "Delivered":
        """Finishes the largest possible batch, to see what becomes of it."""
        if not recipe.needs_finish:
            return cls(recipe.schema)
        text_sizes = [
            column.repeat * recipe.longest(column) for column in recipe.ragged if column.element.text_type
        ]
        try:
            leaves = _leaves(_finish_trial_batch(recipe, rows, device, _PLACEHOLDER_TEXT))
        except Exception:
            if not text_sizes:
                raise
            # A transform that parses its text need only accept the empty text that pads sequences.
            leaves = _leaves(_finish_trial_batch(recipe, rows, device, b""))
        text_columns = tuple(
            TextColumn(path, text_type, np.array(value, object).ndim)
            for path, value in leaves.items()
            if (text_type := text.infer_text_type(value))
        )
        for index, column in enumerate(text_columns):
            column.encode_in(leaves, index)
            if recipe.has_transform:  # The length of its text depends on the values, unlike most shapes.
                row_size = max([len(leaves[column.path]) // rows, *text_sizes]) + text.DEFAULT_MAX_BYTES
                leaves[column.path] = torch.empty(rows * row_size, dtype=torch.uint8, device="meta")
        fields = []
        for path, tensor in leaves.items():
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(
                    f"a transform returns tensors or lists of text, and '{'.'.join(path)}' is "
                    f"{type(tensor).__name__}"
                )
            is_by_row = tensor.shape[:1] == (rows,)
            shape = tuple(tensor.shape[1:]) if is_by_row else (-(-tensor.numel() // rows),)
            fields.append(Field(path, shape, tensor.dtype))
        return cls(Schema(fields), tuple(tensor.ndim for tensor in leaves.values()), text_columns)

    def tensors_of(self, batch: Batch, rows: int) -> list[torch.Tensor]:
        """A finished batch's contiguous tensors, if they fit in a slot of this many rows."""
        leaves = _leaves(batch)
        for index, column in enumerate(self.text_columns):
            if column.path in leaves:
                column.encode_in(leaves, index)
        if mismatched := leaves.keys() ^ {field.path for field in self.schema.fields}:
            path = min(path for path in mismatched if path[0] != _TEXT_SIZES)
            raise ValueError(f"the transform returns '{'.'.join(path)}' for some batches only")
        for field, axes in zip(self.schema.fields, self.axes, strict=True):
            if not isinstance(tensor := leaves[field.path], torch.Tensor):
                raise TypeError(f"the transform returns a tensor for '{field.name}' for some batches only")
            if (tensor.dtype, tensor.ndim) != (field.dtype, axes) or tensor.nbytes > rows * field.size:
                raise ValueError(self._describe_mismatch(field, tensor, rows))
        return [leaves[field.path].resolve_conj().resolve_neg().contiguous() for field in self.schema.fields]

    def _describe_mismatch(self, field: Field, tensor: torch.Tensor, rows: int) -> str:
        if field.path[0] == _TEXT_SIZES:
            name = ".".join(self.text_columns[int(field.path[1])].path)
            return (
                f"the transform returned text in lists of shape {list(tensor.shape)} for '{name}', which "
                f"does not fit what it returned at startup: {rows} times {list(field.shape)}"
            )
        if field.path in (column.path for column in self.text_columns):
            return (
                f"the transform returned {tensor.nbytes:,} bytes of text for '{field.name}', and a batch "
                f"holds at most {rows * field.size:,}"
            )
        return (
            f"the transform returned {tensor.dtype}{list(tensor.shape)} for '{field.name}', which "
            f"does not fit what it returned for a full batch of zeros: {rows} times {field}"
        )

    def shapes(self, lengths: Sequence[int]) -> list[tuple[int, ...]]:
        """Each field's shape, from the lengths of all their axes."""
        ends = np.cumsum(self.axes).tolist()
        return [tuple(lengths[end - axes : end]) for axes, end in zip(self.axes, ends, strict=True)]

    @staticmethod
    def shaped(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return tensor if tensor.shape == shape else tensor.view(-1)[: math.prod(shape)].view(shape)

    def separate_lengths(self, batch: Batch) -> None:
        """Reverses the encoding of `tensors_of`: sets `batch.lengths`, and decodes the text."""
        if _LENGTHS in batch:
            batch.lengths = batch.pop(_LENGTHS)
        if self.text_columns:
            for column, sizes in zip(self.text_columns, batch.pop(_TEXT_SIZES).values(), strict=True):
                column.decode_in(batch, sizes)
