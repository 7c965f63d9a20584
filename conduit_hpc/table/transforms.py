"""Runs a table's transform, and checks that its outputs still align with the batch's ids and weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from conduit_hpc.table.batch import Batch
from conduit_hpc.table.spec import Transform

Shape = tuple[int, ...]
KeyPath = tuple[Any, ...]


def apply_transform(transform: Transform, batch: Batch) -> Batch:
    """The batch with the fields that `transform` returns. Raises ValueError if their row count differs."""
    input_shapes = dict(_iterate_shapes(batch))  # The transform may modify the batch in place.
    with torch.no_grad():
        fields: Any = transform(batch)
    if not isinstance(fields, Mapping):
        raise TypeError(f"a transform returns the batch's new fields, not {type(fields).__name__}")
    _check_row_count(input_shapes, dict(_iterate_shapes(fields)), batch.lengths)
    return batch.with_fields(fields)


def _check_row_count(
    inputs: Mapping[KeyPath, Any], outputs: Mapping[KeyPath, Shape | None], lengths: Mapping[str, Any]
) -> None:
    """Each output must have all rows or be a statistic, and at least one must not be a statistic."""
    row_count, has_rows = next(iter(inputs.values()))[0], False
    for path, shape in outputs.items():
        input_shape = inputs.get(path)
        if shape is None or _has_row_axis(shape, row_count, input_shape):
            has_rows = True
        elif not shape or (input_shape is None and _is_statistic(shape, inputs)):
            continue
        elif _is_packed(shape, row_count, lengths):
            has_rows = True
        else:
            raise _make_row_count_error(row_count, {path: shape})
    if not has_rows:
        raise _make_row_count_error(row_count, outputs)


def _has_row_axis(shape: Shape, row_count: int, input_shape: Shape | None) -> bool:
    """The rows may be on any axis, as in time-major outputs. `input_shape` is that of the same field."""
    if shape[:1] == (row_count,):
        return True
    # If only the first axis has changed, another axis has the length `row_count` by coincidence.
    return row_count in shape and (input_shape is None or shape[1:] != input_shape[1:])


def _is_statistic(shape: Shape, inputs: Mapping[KeyPath, Any]) -> bool:
    """Whether reducing the rows and other axes of some input gives this shape, with or without `keepdim`."""
    axes = [length for length in shape if length != 1]
    return any(_is_subsequence(axes, input_shape[1:]) for input_shape in inputs.values())


def _is_subsequence(axes: list[int], shape: Shape) -> bool:
    remaining = iter(shape)
    return all(length in remaining for length in axes)


def _is_packed(shape: Shape, row_count: int, lengths: Mapping[str, Any]) -> bool:
    """Whether this is the shape of a ragged field without its padding, or of the offsets of its rows."""
    return any(shape == (row_count + 1,) or int(counts.sum()) in shape[:2] for counts in lengths.values())


def _make_row_count_error(row_count: int, outputs: Mapping[KeyPath, Any]) -> ValueError:
    found = ", ".join(
        f"'{'.'.join(map(str, path))}' of shape {list(shape)}" for path, shape in outputs.items()
    )
    return ValueError(
        f"the transform changed the number of rows: for a batch of {row_count:,} rows, it returned "
        f"{found or 'no fields'}, which would not align with the batch's ids and weights. "
        "Return a mask, and select or reshape rows after sampling"
    )


def _iterate_shapes(fields: Mapping[Any, Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, Shape | None]]:
    for key, value in fields.items():
        if type(value) is not torch.Tensor and isinstance(value, Mapping):
            yield from _iterate_shapes(value, (*path, key))
        else:
            yield (*path, key), _get_shape(value)


def _get_shape(value: Any) -> Shape | None:
    """None for an object whose rows cannot be counted. A list has the inner shape of its first element."""
    if isinstance(value, torch.Tensor):
        return (value.size(0),) if value.is_nested else value.shape
    if isinstance(value, list | tuple):
        inner_shape = _get_shape(value[0]) if value else ()
        return (
            None if inner_shape is None and isinstance(value, tuple) else (len(value), *(inner_shape or ()))
        )
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return ()
    return shape if isinstance(shape := getattr(value, "shape", None), tuple) else None
