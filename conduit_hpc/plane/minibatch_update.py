"""Applies an `update` to the minibatches of an `Epochs` table that were prefetched before it."""

import numpy as np
import torch

from conduit_hpc.planning.plan import TablePlan
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.field_update import FieldUpdate
from conduit_hpc.table.rows import as_bytes
from conduit_hpc.table.schema import Schema, flatten


def is_update_applicable(table: TablePlan, update: FieldUpdate) -> bool:
    """Return whether minibatches hold the updated fields as they are stored."""
    return not (table.spec.transform or update.rows.flats)


def check_update_is_applicable(table: TablePlan, update: FieldUpdate) -> None:
    if table.grain.prefetch and not is_update_applicable(table, update):
        cause = "a transform" if table.spec.transform else "a ragged or text field"
        raise ValueError(
            f"update of table '{table.name}' within a generation is not supported with {cause}, because its "
            "prefetched minibatches would keep the old values: set schedule.prefetch to 0"
        )


def apply_update_to_batch(schema: Schema, update: FieldUpdate, batch: Batch) -> None:
    """Overwrite the batch's rows that `update` names. `update` must be on the host."""
    _, batch_indices, update_indices = np.intersect1d(
        batch.ids.cpu().numpy(), update.ids, return_indices=True
    )
    if not len(batch_indices):
        return
    tensors = dict(flatten(batch))
    for field_index, column in zip(update.field_indices, update.rows.columns, strict=True):
        target = as_bytes(tensors[schema.fields[field_index].path])
        values = torch.from_numpy(as_bytes(column)[update_indices])
        target[torch.from_numpy(batch_indices).to(target.device)] = values.to(target.device)
