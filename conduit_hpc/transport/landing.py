"""The slots in which an owner leaves finished batches for one learner."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from conduit_hpc.memory.shared import Word, words
from conduit_hpc.table.delivered import Delivered
from conduit_hpc.table.draws import BATCH_LINES
from conduit_hpc.table.outputs import column_offsets
from conduit_hpc.transport.errors import CorruptChannelError

END = -1  # in place of a count of rows: the table has run dry
_WORDS, _HEADER = 13, 4


class Landing:
    """The learner grants empty slots in an order of its choice, and the owner fills them in that order.

    Batch n lands in slot `order[n % slots]`. The columns of a GPU learner's slots are in device memory,
    which the owner shares apart from this.
    """

    @staticmethod
    def sizes(form: Delivered, rows: int, slots: int, on_device: bool) -> list[int]:
        labels = [8 * slots * size for size in (1 + _HEADER + sum(form.axes), BATCH_LINES * rows)]
        return [
            (_WORDS + 1) * Word.SIZE,  # and `Lane.sample_totals`
            *labels,
            0 if on_device else slots * column_offsets(form.schema, rows)[-1],
        ]

    def __init__(self, form: Delivered, rows: int, slots: int, regions: Sequence[NDArray[np.uint8]]) -> None:
        counters, labels, draws, self.host_columns = regions
        self.slots = slots
        *self.offsets, self.slot_size = column_offsets(form.schema, rows)
        (
            self.granted,  # slots, by the learner
            self.discarded,  # batches that it did not hand out
            self.taken,  # and that it did, which with `Epochs` are those of its generation
            self.waiting,  # While it waits, this is the number of batches that it needs to be filled,
            self.blocked,  # and so is this, unless it may yet write them itself.
            self.version,  # of its weights
            self.generation,  # the number that it has finished or left
            self.filled,  # batches, by the owner
            self.prefetch,  # the schedule, by the owner
            self.steps,
            self._last,
            self.valid_from,  # Earlier batches were drawn before the last `clear`, by the owner,
            self.valid_generation,  # and so were earlier generations.
        ) = words(counters, _WORDS)
        order, headers, shapes, _ = np.split(
            labels.view(np.int64), np.cumsum([1, _HEADER, sum(form.axes)]) * slots
        )
        self.order = order.data
        self.headers = headers.view(np.float64).reshape(slots, _HEADER)  # rows, mass, least mass, generation
        self.shapes = shapes.reshape(slots, sum(form.axes))
        self.draws = draws.view(np.int64)[: slots * BATCH_LINES * rows].reshape(slots, BATCH_LINES, rows)

    def demand(self) -> tuple[int, ...]:
        """The learner's words, read against the order in which it writes them."""
        words = (
            self.blocked,
            self.waiting,
            self.granted,
            self.discarded,
            self.generation,
            self.version,
            self.taken,
        )
        return tuple([word.get() for word in words])

    def count_credits(self, granted_count: int, filled_count: int) -> int:
        """Return the number of slots that the owner may fill."""
        if not 0 <= granted_count - filled_count <= self.slots:
            raise CorruptChannelError(
                f"a delivery queue of {self.slots} slots has granted={granted_count:,} "
                f"and filled={filled_count:,}"
            )
        return granted_count - filled_count

    def stop_waiting(self) -> None:
        self.blocked.set(0)
        self.waiting.set(0)

    def end_after(self, batches: int) -> None:
        self._last.set(batches + 1)

    @property
    def is_owed(self) -> bool:
        """Whether the learners stop after some batches, and not before the first."""
        return self._last.get() > 1

    def has_ended(self, batches: int) -> bool:
        """Whether a learner that has had this many batches will get no more."""
        return 0 < self._last.get() <= batches + 1
