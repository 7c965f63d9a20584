"""Rows in an archive: their records as one compound dataset, and their ragged values beside it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from conduit_hpc.memory.base import Int64s
from conduit_hpc.table import text
from conduit_hpc.table.rows import Rows, label_lines
from conduit_hpc.table.saving.archive import Archive, ArchiveWriter
from conduit_hpc.table.schema import Schema

MOST_FIELDS = 500  # HDF5 limits a type's description to 64 kB. Longer records are saved as plain bytes.


def _record_dtype(schema: Schema) -> np.dtype:
    places = [(field, at) for field, at in zip(schema.fixed, schema.offsets, strict=True) if field.size]
    names = [field.name for field, _ in places]
    if (
        not 0 < len(set(names)) == len(names) <= MOST_FIELDS
        or sum(map(len, names)) > 16_000
        or not all(names)
    ):
        return np.dtype(f"V{schema.record_size}")
    formats, offsets = [(field.carrier, field.shape) for field, _ in places], [at for _, at in places]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": schema.record_size})


class RowsWriter:
    def __init__(self, archive: ArchiveWriter, name: str, schema: Schema, sizes: Int64s) -> None:
        """`sizes` has a line for each ragged field, with the bytes of every row."""
        self._records = archive.column(name, _record_dtype(schema), sizes.shape[1])
        self.block_rows = max(self._records.block_rows * schema.record_size // schema.row_size, 1)
        self._values = []
        for index, its in enumerate(sizes):
            archive.array(f"{name}_ragged/{index}/sizes", its)
            self._values.append(archive.column(f"{name}_ragged/{index}/values", np.uint8, int(its.sum())))

    def append(self, rows: Rows) -> None:
        for column, part in zip([self._records, *self._values], [*rows.columns, *rows.flats], strict=True):
            column.append(part)  # type: ignore[arg-type]


class RowsReader:
    def __init__(self, archive: Archive, name: str, schema: Schema) -> None:
        self._archive, self._schema, self.records = archive, schema, archive[name]
        if self.records.row_size != schema.record_size:
            size = self.records.row_size
            raise archive.fault(f"{name} has rows of {size:,} bytes, and not {schema.record_size:,}")
        self._ragged = [f"{name}_ragged/{index}" for index in range(len(schema.ragged))]
        self.block_rows = max(self.records.block_rows * schema.record_size // schema.row_size, 1)

    @cached_property
    def _edges(self) -> Sequence[Int64s]:
        edges = []
        for name, (index, element) in zip(self._ragged, self._schema.ragged.items(), strict=True):
            column, most = self._archive[f"{name}/sizes"], self._schema.fields[index].size
            if (column.shape, column.dtype) != (self.records.shape[:1], np.int64):
                raise self._archive.fault(f"{name} does not have a size for each row")
            # A batch has room for the longest row that the field allows, and no more.
            if (((sizes := column.whole()) < 0) | (sizes > most) | (sizes % element.size > 0)).any():
                raise self._archive.fault(f"{name} has a size that the field '{element.name}' cannot have")
            edges.append(np.append(0, np.cumsum(sizes)))
        return edges

    def read(self, start: int, count: int) -> Rows:
        """Of the labels, only the ragged sizes are filled in."""
        records = np.empty((count, self._schema.record_size), np.uint8)
        self.records.read(start, records)
        labels, flats = np.zeros((label_lines(False, len(self._ragged)), count), np.int64), []
        for line, (name, edges) in enumerate(zip(self._ragged, self._edges, strict=True), -len(self._ragged)):
            labels[line] = np.diff(edges[start : start + count + 1])
            flats.append(self._archive[f"{name}/values"].part(int(edges[start]), int(labels[line].sum())))
        rows = Rows([records], [*flats], labels, packed=True)
        for element, values, sizes in zip(
            self._schema.ragged.values(), flats, rows.ragged_sizes, strict=True
        ):
            if element.text_type is str:
                with self._archive.blamed():  # Invalid UTF-8 would otherwise fail a later sample.
                    text.decode_rows(str, values, sizes)
        return rows
