"""The owner's end of one learner's landing: where a batch is put together, and how it is handed over."""

from collections.abc import Sequence

import numpy as np

from conduit_hpc.memory import Block, Memory, host
from conduit_hpc.memory.base import Int64s
from conduit_hpc.planning.plan import TablePlan
from conduit_hpc.table import draws
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.outputs import column_offsets
from conduit_hpc.transport.bell import Bell
from conduit_hpc.transport.landing import END, Landing

Header = tuple[int, float, float, int]  # as in `Landing`


class Runway:
    """Batches are put together in their slots."""

    def __init__(self, table: TablePlan, landing: Landing, columns: Block, mover: Memory, bell: Bell) -> None:
        self.landing, self.columns, self.filled, self._bell = landing, columns, 0, bell
        self._table, self._mover = table, mover
        self.starved = {
            "rows": 0.0,
            "learners": 0.0,
        }  # seconds that its learner has waited, and not for owners
        self.site, self.starts, offsets = self._choose_site()  # where each slot's batch is put together
        base = mover.reach(self.site)
        self.copies = [table.recipe.copies([base + start + at for at in offsets]) for start in self.starts]

    def _choose_site(self) -> tuple[Block, list[int], list[int]]:
        landing = self.landing
        host.populate(landing.host_columns)  # A gather into new pages takes ten times as long.
        return self.columns, [slot * landing.slot_size for slot in range(landing.slots)], landing.offsets

    def next_slot(self) -> int:
        self.filled += 1
        return self.landing.order[(self.filled - 1) % self.landing.slots]

    def note(self, slot: int, offset: int, draw: Int64s, spans: Sequence[Int64s]) -> None:
        """Takes what belongs to the rows that were put in from `offset` on. Pieces come in order."""
        self.landing.draws[slot, :, offset : offset + draw.shape[1]] = draw[: draws.BATCH_LINES]

    def close(self, slot: int, header: Header) -> None:
        self.landing.headers[slot] = header

    def hand_over(self, batches: int) -> None:
        """A learner that waits need not wait for the rest of the round."""
        self.landing.filled.set(batches)
        self._bell.ring()

    def make_room(self, size: int) -> int:
        """An address for this many bytes of ragged values, which last until the batch is closed."""
        raise NotImplementedError


class FinishingRunway(Runway):
    """Batches are put together aside, then padded and transformed, and then copied to their slots."""

    def __init__(self, table: TablePlan, landing: Landing, columns: Block, mover: Memory, bell: Bell) -> None:
        super().__init__(table, landing, columns, mover, bell)
        self._bytes, self._used = mover.tensor(self.site), self._size
        self._spans: list[Sequence[Int64s]] = []

    def _choose_site(self) -> tuple[Block, list[int], list[int]]:
        table = self._table
        *self._offsets, self._size = column_offsets(table.recipe.schema, table.batch_size)
        from_afar = table.recipe.ragged_size * table.batch_size * (len(table.capacities) > 1)
        return self._mover.allocate(self._size + from_afar), [0] * self.landing.slots, self._offsets

    def make_room(self, size: int) -> int:
        self._used += size
        return self.site.address + self._used - size

    def note(self, slot: int, offset: int, draw: Int64s, spans: Sequence[Int64s]) -> None:
        super().note(slot, offset, draw, spans)
        self._spans.append(spans)

    def close(self, slot: int, header: Header) -> None:
        super().close(slot, header)
        (count, mass, least_mass, _), table, mover = header, self._table, self._mover
        if count == END:
            return
        recipe, landing = table.recipe, self.landing
        tensors = [
            self._bytes[at : at + count * field.size].view(field.dtype).view(count, *field.shape)
            for field, at in zip(recipe.schema.fields, self._offsets, strict=True)
        ]
        nothing = [np.empty((0, 2), np.int64)] * len(recipe.ragged)
        spans = [np.concatenate(pieces) for pieces in zip(nothing, *self._spans, strict=True)]
        lengths = recipe.pad(tensors, spans, count, mover)
        scale = (mass, least_mass, table.spec.beta, mover.device)
        batch = recipe.finish(
            Batch.of(recipe.schema.nest(tensors), landing.draws[slot, :, :count].copy(), scale), lengths
        )
        finished = [tensor.to(mover.device) for tensor in table.delivered.tensors_of(batch, table.batch_size)]
        base = mover.reach(self.columns) + slot * landing.slot_size
        for tensor, at in zip(finished, landing.offsets, strict=True):
            mover.copy(base + at, tensor.data_ptr(), tensor.nbytes)
        landing.shapes[slot] = [length for tensor in finished for length in tensor.shape]
        mover.synchronize()  # before a Get overwrites the site
        self._spans, self._used = [], self._size
