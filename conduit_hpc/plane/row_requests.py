"""The operations behind `get`, `update`, `scan` and `clear` in a job. Every shard applies each of them.

A request is a list of operations of bounded size, and all of them are applied between two draws.
"""

from typing import NamedTuple

import numpy as np

from conduit_hpc.memory.base import Int64s
from conduit_hpc.table.field_update import FieldUpdate
from conduit_hpc.table.rows import Rows
from conduit_hpc.table.shard import NOT_STORED, Shard


class FoundRows(NamedTuple):
    indices: Int64s  # among the ids of the request
    rows: Rows


class ReadRows(NamedTuple):
    ids: Int64s
    first_index: int  # of `ids` among those of the request

    def apply_to_shard(self, shard: Shard, shard_index: int) -> FoundRows | None:
        slots = shard.find_slots(self.ids)
        indices = np.flatnonzero(slots != NOT_STORED)
        return FoundRows(self.first_index + indices, shard.read(slots[indices])) if len(indices) else None


class OverwriteRows(NamedTuple):
    update: FieldUpdate

    def apply_to_shard(self, shard: Shard, shard_index: int) -> ValueError | None:
        """Return the error instead of raising it, since it is the client's and must not end the job."""
        try:
            shard.check_can_overwrite()
        except ValueError as error:
            return error
        shard.overwrite_rows(shard.find_slots(self.update.ids), self.update)
        shard.store.writer.synchronize()  # before the update's memory is freed
        return None


class IdPage(NamedTuple):
    """Some ids of one shard, and the sequence numbers that remain to be listed."""

    ids: Int64s
    remaining: range


class ListFirstIds(NamedTuple):
    max_count: int

    def apply_to_shard(self, shard: Shard, shard_index: int) -> IdPage:
        return _list_ids(shard, range(shard.oldest, shard.write_count), self.max_count)


class ListMoreIds(NamedTuple):
    shard_index: int
    remaining: range
    max_count: int

    def apply_to_shard(self, shard: Shard, shard_index: int) -> IdPage | None:
        return _list_ids(shard, self.remaining, self.max_count) if shard_index == self.shard_index else None


class ClearRows:
    """The owner applies this one itself, since it also concerns inboxes and prefetched batches."""


Operation = ReadRows | OverwriteRows | ListFirstIds | ListMoreIds | ClearRows


def _list_ids(shard: Shard, sequence_numbers: range, max_count: int) -> IdPage:
    ids, start = shard.list_ids(sequence_numbers.start, sequence_numbers.stop, max_count)
    return IdPage(ids, range(start, sequence_numbers.stop))
