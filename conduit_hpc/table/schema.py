"""The fields of a row: how they nest, and where each lies in a record."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conduit_hpc.memory.base import aligned
from conduit_hpc.table import ragged, text
from conduit_hpc.table.checks import whole_number
from conduit_hpc.table.field import Array, Field, dtype_from

Path = tuple[str, ...]
Row = Mapping[str, Any]


def _entries(row: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if not isinstance(row, Mapping):
        raise TypeError(f"expected a mapping from field names to values, not {type(row).__name__}")
    if not list(row.keys()):
        raise ValueError(f"field '{'.'.join(path)}' is an empty mapping" if path else "there are no fields")
    for key, value in row.items():
        if not isinstance(key, str):
            raise TypeError(f"field names are strings, not {key!r}")
        yield (*path, key), value


def flatten(row: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for inner, value in _entries(row, path):
        if isinstance(value, Mapping):
            yield from flatten(value, inner)
        else:
            yield inner, value


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: mapped(function, value) for key, value in nested.items()}
    return function(nested)


def _declared(fields: Any, path: Path = ()) -> Iterator[Field]:
    for inner, spec in _entries(fields, path):
        name = ".".join(inner)
        if isinstance(spec, Mapping) and all(isinstance(value, Mapping) for value in spec.values()):
            yield from _declared(spec, inner)
            continue
        if isinstance(spec, Mapping) and (unknown := spec.keys() - {"shape", "dtype", "ragged"}):
            raise ValueError(
                f"field '{name}' has the unknown key {unknown.pop()!r}; it takes shape, dtype and ragged"
            )
        if not isinstance(spec, Mapping) or "dtype" not in spec:
            raise ValueError(f"field '{name}' needs a dtype, as in {{shape: [4], dtype: float32}}")
        shape = spec.get("shape", ())
        axes = shape if isinstance(shape, list | tuple) else [shape]
        lengths = tuple(whole_number(f"the shape of field '{name}'", axis, least=0) for axis in axes)
        if not isinstance(is_ragged := spec.get("ragged", False), bool):
            raise TypeError(f"field '{name}': ragged must be true or false, not {is_ragged!r}")
        if text_type := text.parse_text_type(spec["dtype"]):
            if len(lengths) > 1 or 0 in lengths:
                raise ValueError(
                    f"field '{name}' holds text, so its shape is one positive limit in bytes, "
                    f"not {list(lengths)}"
                )
            yield Field.for_text(inner, text_type, *lengths)
            continue
        if is_ragged and (not lengths or 0 in lengths):
            raise ValueError(f"field '{name}' is ragged, so its shape starts with the most elements of a row")
        yield Field(inner, lengths, dtype_from(spec["dtype"], name), is_ragged)


class Schema:
    """A row is stored as one record, so that a random row costs few cache misses.

    Ragged values are kept apart. In `fixed`, which describes the record, their fields are empty.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self.fields = tuple(fields)
        self.ragged = {index: ragged.element_of(field) for index, field in enumerate(fields) if field.ragged}
        self.fixed = fields = tuple(Field(f.path, (0,), f.dtype) if f.ragged else f for f in fields)
        self.flat = all(len(field.path) == 1 for field in fields)
        self._names = tuple(field.name for field in fields)
        self._outline = self.nest([None] * len(fields))
        # The best-aligned fields come first, so that none needs padding and a GPU gets its widest loads.
        alignments = [math.gcd(field.size, 16) for field in fields]
        self.offsets, end = [0] * len(fields), 0
        for index in sorted(range(len(fields)), key=lambda index: -alignments[index]):
            self.offsets[index], end = end, end + fields[index].size
        self.record_size = aligned(max(end, 1), max(alignments))
        self.row_size = self.record_size + sum(self.fields[index].size for index in self.ragged)  # at most

    @classmethod
    def declared(cls, fields: Row) -> "Schema":
        return cls(list(_declared(fields)))

    @classmethod
    def like(cls, row: Row, batched: bool) -> "Schema":
        return cls([Field.like(path, value, batched) for path, value in flatten(row)])

    def declaration(self) -> dict[str, Any]:
        """What `declared` takes."""
        return self.nest(
            [{"shape": list(f.shape), "dtype": f.dtype_name, "ragged": f.ragged} for f in self.fields]
        )

    def entries(self, values: Sequence[Any]) -> Any:
        """What a dict is made from, to equal `nest`."""
        return zip(self._names, values) if self.flat else self.nest(values)  # noqa: B905 (the keyword is slow)

    def nest(self, values: Sequence[Any]) -> dict[str, Any]:
        """One value for each field, nested as a row is."""
        row: dict[str, Any] = {}
        for field, value in zip(self.fields, values, strict=True):
            level = row
            for key in field.path[:-1]:
                level = level.setdefault(key, {})
            level[field.path[-1]] = value
        return row

    def conform(self, rows: Row, batched: bool) -> tuple[list[Array], list[Array], list[list[int]]]:
        """Each field's checked, contiguous column, and each ragged field's bytes and sizes."""
        columns: list[Array] = []
        flats, sizes = [], []
        for index, (field, leaf) in enumerate(zip(self.fields, self._leaves(rows), strict=True)):
            if field.ragged:
                flat, lengths = ragged.conform(self.ragged[index], field.shape[0], leaf, batched)
                if type(rows) is not dict and batched:
                    flat, lengths = self._strip_padding(rows, index, flat, lengths)
                flats.append(flat)
                sizes.append(lengths)
                columns.append(np.empty((len(lengths), 0), np.uint8))
            else:
                columns.append(field.conform(leaf, True) if batched else field.conform(leaf)[None])
        counts = [column.shape[0] for column in columns]
        if counts.count(counts[0]) != len(counts):
            each = ", ".join(f"'{name}' has {count}" for name, count in zip(self._names, counts, strict=True))
            raise ValueError(f"fields differ in their number of rows: {each}")
        return columns, flats, sizes

    def _strip_padding(self, rows: Row, index: int, flat: Array, sizes: list[int]) -> tuple[Array, list[int]]:
        from conduit_hpc.table.batch import Batch  # It imports this module.

        if isinstance(rows, Batch) and (lengths := rows.lengths.get(self.fields[index].name)) is not None:
            return ragged.strip_padding(self.ragged[index], flat, sizes, lengths)
        return flat, sizes

    def _leaves(self, row: Row) -> list[Any]:
        leaves: list[Any] = []
        if _collect(row, self._outline, leaves):
            return leaves
        given = dict(flatten(row))
        missing = [f"field '{field.name}' is missing" for field in self.fields if field.path not in given]
        known = {field.path for field in self.fields}
        unknown = [f"field '{'.'.join(path)}' is unknown" for path in given if path not in known]
        if missing or unknown:
            raise ValueError(f"{'; '.join(missing + unknown)} (the table holds {', '.join(self._names)})")
        return [given[field.path] for field in self.fields]


def _collect(row: Any, outline: dict[str, Any], leaves: list[Any]) -> bool:
    """The quick way through plain dicts with the right keys. False for anything else."""
    if type(row) is not dict or len(row) != len(outline):
        return False
    try:
        for key, inner in outline.items():
            if inner is None:
                leaves.append(row[key])
            elif not _collect(row[key], inner, leaves):
                return False
    except KeyError:
        return False
    return True
