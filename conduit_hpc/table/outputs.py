"""The memory that batches are handed out in. None of it is reused while a caller can still see it."""

import math
import sys
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from numpy.typing import NDArray

from conduit_hpc.memory import HOST, Memory, host
from conduit_hpc.memory.base import NO_SCRIPT, SOURCE, TARGET, Int64s, aligned, copy_of
from conduit_hpc.table.recipe import Recipe
from conduit_hpc.table.schema import Schema

if TYPE_CHECKING:
    from conduit_hpc.memory.device import DeviceMemory, Form

POOL_SLOTS = 6


def column_offsets(schema: Schema, rows: int) -> list[int]:
    """Where each field's column starts in a batch of `rows`, and last of all where the batch ends."""
    return np.cumsum([0, *(aligned(field.size * rows) for field in schema.fields)]).tolist()


class HostSlot:
    """Host memory for one batch.

    Every tensor, view or array made from a column keeps that column's array alive, so the arrays'
    reference counts tell whether the slot is free. Tensors are made anew each time, or they would carry
    one batch's `unsqueeze_` or `requires_grad_` into the next.
    """

    def __init__(self, schema: Schema, rows: int, memory: NDArray[np.uint8] | None = None) -> None:
        offsets = column_offsets(schema, rows)
        self.rows = rows
        self._memory = host.empty(offsets[-1]) if memory is None else memory
        self._arrays = [
            self._memory[at : at + field.size * rows].view(field.carrier).reshape(rows, *field.shape)
            for field, at in zip(schema.fields, offsets, strict=False)
        ]
        self.addresses = [host.address_of(self._memory) + at for at in offsets[:-1]]
        self._carried = [
            (index, field.dtype) for index, field in enumerate(schema.fields) if not field.in_numpy
        ]
        self._references = sum(map(sys.getrefcount, self._arrays))

    def is_free(self) -> bool:
        return sum(map(sys.getrefcount, self._arrays)) == self._references

    def tensors(self) -> list[torch.Tensor]:
        tensors = list(map(torch.from_numpy, self._arrays))
        for index, dtype in self._carried:
            tensors[index] = tensors[index].view(dtype)
        return tensors


class HostOutputs:
    """Gathers into a few reused slots: fresh memory would double the time of wide rows, in page faults."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._pool: list[tuple[HostSlot, Int64s]] = []

    def gather(self, count: int, script: Int64s) -> list[torch.Tensor]:
        for slot, copies in self._pool:  # noqa: B007
            if slot.rows == count and slot.is_free():
                break
        else:
            slot = HostSlot(self._recipe.schema, count)
            copies = self._recipe.copies(slot.addresses)
            self._pool = [(slot, copies), *self._pool[: POOL_SLOTS - 1]]
        HOST.gather(copies, count, script)
        return slot.tensors()


class DeviceOutputs:
    """Gathers into new tensors. Torch's allocator already knows when their memory can be reused."""

    def __init__(self, schema: Schema, memory: "DeviceMemory", copies: Int64s) -> None:
        self._schema, self._memory, self._copies = schema, memory, copies
        self._targets = copies[:, TARGET].data
        self._forms: tuple[int, list[Form]] = (-1, [])  # for the last row count

    def gather(self, count: int, script: Int64s = NO_SCRIPT) -> list[torch.Tensor]:
        if count != self._forms[0]:
            shapes = [(count, *field.shape) for field in self._schema.fields]
            self._forms = (count, self._forms_of(shapes))
        tensors = self._memory.empty(self._forms[1])
        for index, tensor in enumerate(tensors):
            self._targets[index] = tensor.data_ptr()
        self._memory.gather(self._copies, count, script)
        return tensors

    def copy_as(self, shapes: list[tuple[int, ...]]) -> list[torch.Tensor]:
        """Tensors of these shapes, from the start of sources that are contiguous."""
        tensors = self._memory.empty(self._forms_of(shapes))
        sources = self._copies[:, SOURCE].tolist()
        copies = [
            copy_of(tensor.nbytes, at, 0, tensor.data_ptr())
            for tensor, at in zip(tensors, sources, strict=True)
        ]
        self._memory.gather(np.array(copies), 1)
        return tensors

    def _forms_of(self, shapes: list[tuple[int, ...]]) -> list["Form"]:
        return [
            (shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), field.dtype)
            for shape, field in zip(shapes, self._schema.fields, strict=True)
        ]


def create_outputs(recipe: Recipe, memory: Memory) -> HostOutputs | DeviceOutputs:
    if memory.on_device:
        return DeviceOutputs(recipe.schema, cast("DeviceMemory", memory), recipe.copies(0))
    return HostOutputs(recipe)
