"""Builds the batches of `get` and `scan`: rows as they are stored, without the view or the transform."""

from functools import lru_cache, partial

import numpy as np
import torch

from conduit_hpc.memory import Memory
from conduit_hpc.memory.base import Int64s
from conduit_hpc.table import draws, ragged
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.outputs import create_outputs
from conduit_hpc.table.recipe import Recipe
from conduit_hpc.table.rows import VERSION, Rows, address, moved
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.shard import Shard
from conduit_hpc.table.spec import TableSpec

MAX_SELECTIONS = 16
MAX_POOLED_BYTES = 64 << 20  # The memory of a larger batch is freed with the batch.

FieldNames = tuple[str, ...] | None  # top-level names, or None for all fields


def build_empty_batch(device: torch.device) -> Batch:
    """The result of `get` from a table that has no fields yet."""
    return Batch.of({}, np.empty((draws.BATCH_LINES, 0), np.int64), (1.0, 1.0, 0.0, device))


class _Selection:
    """The layout of a batch that has some of a schema's fields."""

    def __init__(self, stored: Schema, field_names: FieldNames, memory: Memory) -> None:
        stored_names = dict.fromkeys(field.path[0] for field in stored.fields)
        names = tuple(stored_names) if field_names is None else field_names
        if not names or any(name not in stored_names for name in names):
            raise ValueError(f"fields must name some of {list(stored_names)}, got {list(names)}")
        indices = [index for index, field in enumerate(stored.fields) if field.path[0] in names]
        selected = Schema([stored.fields[index] for index in indices])
        selected.offsets = [stored.offsets[index] for index in indices]  # It is read from the full records.
        selected.record_size = stored.record_size
        self.row_bytes = sum(field.size for field in selected.fixed)
        self.ragged_indices = [position for position, index in enumerate(stored.ragged) if index in indices]
        self.recipe = Recipe(selected, TableSpec(capacity=1))
        self.outputs = create_outputs(self.recipe, memory)


class StoredRowReader:
    """Its batches are in `memory`, and have weights and probabilities of 1. It is not thread-safe."""

    def __init__(self, schema: Schema, memory: Memory) -> None:
        self._record_size = schema.record_size
        self._memory = memory
        self._get_selection = lru_cache(MAX_SELECTIONS)(partial(_Selection, schema, memory=memory))

    def read_from_shard(self, shard: Shard, ids: Int64s, field_names: FieldNames = None) -> Batch:
        """The rows with these ids that `shard` holds, in order."""
        return self.read_draw(shard, shard.describe_slots(shard.find_slots(ids)), field_names)

    def read_draw(self, shard: Shard, draw: Int64s, field_names: FieldNames) -> Batch:
        selection = self._get_selection(field_names)
        if self._memory.on_device:
            shard.store.settle()
        spans = [shard.store.spans[index, draw[draws.SLOT]] for index in selection.ragged_indices]
        return self._gather_batch(selection, draw, draw[draws.ADDRESS], spans)

    def unpack_rows(self, ids: Int64s, rows: Rows, field_names: FieldNames = None) -> Batch:
        """A batch of the packed `rows` that `Shard.read` has returned."""
        selection = self._get_selection(field_names)
        records, *flats = (moved(part, self._memory.device) for part in (*rows.columns, *rows.flats))
        draw = np.empty((draws.BATCH_LINES, rows.size), np.int64)
        draw[draws.ID] = ids
        draw[draws.VERSION] = rows.labels[VERSION]
        draw[draws.MASS].view(np.float64)[:] = 1
        addresses = address(records) + self._record_size * np.arange(rows.size)
        spans = [
            ragged.spans_at(address(flats[index]), rows.ragged_sizes[index])
            for index in selection.ragged_indices
        ]
        return self._gather_batch(selection, draw, addresses, spans)

    def _gather_batch(
        self, selection: _Selection, draw: Int64s, addresses: Int64s, spans: list[Int64s]
    ) -> Batch:
        recipe, memory, row_count = selection.recipe, self._memory, len(addresses)
        is_pooled = row_count * selection.row_bytes <= MAX_POOLED_BYTES
        outputs = selection.outputs if is_pooled else create_outputs(recipe, memory)
        tensors = outputs.gather(row_count, addresses)
        lengths = recipe.pad(tensors, spans, row_count, memory) if spans else None
        batch = Batch.of(recipe.schema.entries(tensors), draw, (1.0, 1.0, 0.0, memory.device))
        return recipe.finish(batch, lengths) if spans else batch
