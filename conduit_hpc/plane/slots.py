"""A learner's side of its landing slots: turning a filled one into tensors, and knowing when it is free."""

from collections import deque
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import numpy as np
import torch

from conduit_hpc.memory import Block
from conduit_hpc.memory.base import copy_of
from conduit_hpc.plane.slot_inheritance import remap_privately
from conduit_hpc.table.delivered import Delivered
from conduit_hpc.table.outputs import DeviceOutputs, HostSlot
from conduit_hpc.table.schema import Schema
from conduit_hpc.transport.landing import Landing

if TYPE_CHECKING:
    from conduit_hpc.memory.device import DeviceMemory


Shapes = list[tuple[int, ...]] | None  # of a finished batch's fields


class HostSlots:
    """Batches are handed out where they landed. A caller that keeps too many gets copies."""

    def __init__(self, schema: Schema, rows: int, landing: Landing, depth: int) -> None:
        """`depth` slots are always left for the owner to fill."""
        size = landing.slot_size
        self._slots = [
            HostSlot(schema, rows, landing.host_columns[i * size :][:size]) for i in range(landing.slots)
        ]
        self._columns = landing.host_columns
        self._slot_size = size
        self._free = list(range(landing.slots))
        self._lent: list[int] = []
        self._rows, self._most_lent = rows, landing.slots - depth

    def empty_slot(self) -> int:
        return self._free.pop()

    def reset(self, granted_slots: Collection[int]) -> None:
        """Rebuild the free list, given the slots that are granted and unread."""
        self._lent = [slot for slot in self._lent if slot not in granted_slots]
        self._free = sorted(set(range(len(self._slots))).difference(granted_slots, self._lent))

    def synchronize(self) -> None:
        """A host batch is complete as soon as it exists."""

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def reclaim(self) -> None:
        for slot in [slot for slot in self._lent if self._slots[slot].is_free()]:
            self._lent.remove(slot)
            self._free.append(slot)

    def tensors(self, slot: int, count: int, shapes: Shapes) -> list[torch.Tensor]:
        tensors = self._slots[slot].tensors()
        if shapes:
            tensors = list(map(Delivered.shaped, tensors, shapes))
        elif count < self._rows:
            tensors = [tensor[:count] for tensor in tensors]
        if len(self._lent) < self._most_lent:
            self._lent.append(slot)
            return tensors
        self._free.append(slot)
        return [tensor.clone() for tensor in tensors]

    def prepare_fork(self) -> Callable[[], None]:
        """Copy the slots that batches refer to. The result detaches a child's slots from the parent's."""
        size = self._slot_size
        regions = [
            self._columns[slot * size :][:size] for slot in self._lent if not self._slots[slot].is_free()
        ]
        snapshots = [region.copy() for region in regions]

        def detach_slots() -> None:
            remap_privately(self._columns)
            for region, snapshot in zip(regions, snapshots, strict=True):
                region[:] = snapshot

        return detach_slots


class DeviceSlots:
    """One launch copies a batch into new tensors, at device speed and without a wait.

    Torch's allocator then answers for their lifetime on every stream, even after the owner has gone.
    """

    def __init__(self, schema: Schema, landing: Landing, memory: "DeviceMemory", columns: Block) -> None:
        self._memory = memory
        self.check_not_capturing = memory.check_not_capturing
        self._outputs = []
        for slot in range(landing.slots):
            base = columns.address + slot * landing.slot_size
            places = zip(schema.fields, landing.offsets, strict=True)
            copies = np.array([copy_of(field.size, base + at, field.size) for field, at in places])
            self._outputs.append(DeviceOutputs(schema, memory, copies))
        self._copied = [torch.cuda.Event() for _ in range(landing.slots)]
        self._free = deque(range(landing.slots))

    def empty_slot(self) -> int:
        """The slot that was read longest ago. This waits only if the GPU is several batches behind."""
        slot = self._free.popleft()
        self._copied[slot].synchronize()
        return slot

    def reset(self, granted_slots: Collection[int]) -> None:
        self._free = deque(slot for slot in range(len(self._outputs)) if slot not in granted_slots)

    def synchronize(self) -> None:
        """Complete the batches made so far, so that a later call can return them on any stream."""
        self._memory.synchronize()

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def reclaim(self) -> None:
        """No slot is ever lent."""

    def tensors(self, slot: int, count: int, shapes: Shapes) -> list[torch.Tensor]:
        outputs = self._outputs[slot]
        tensors = outputs.copy_as(shapes) if shapes else outputs.gather(count)
        self._copied[slot].record(self._memory.stream)
        self._free.append(slot)
        return tensors
