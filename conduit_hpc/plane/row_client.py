"""A client's part in row requests: it submits their operations to its owner, and merges the results."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from conduit_hpc.locks import run_with_cleanup
from conduit_hpc.memory.base import Int64s
from conduit_hpc.plane.link import Link
from conduit_hpc.plane.row_requests import (
    ClearRows,
    IdPage,
    ListFirstIds,
    ListMoreIds,
    Operation,
    OverwriteRows,
    ReadRows,
)
from conduit_hpc.planning.plan import TablePlan
from conduit_hpc.table.field_update import FieldUpdate
from conduit_hpc.table.rows import Rows, joined, label_lines
from conduit_hpc.table.waiting import Wait
from conduit_hpc.transport.channel import Lane

MAX_OPERATION_BYTES = 16 << 20  # of rows, in one message between owners
IDS_PER_PAGE = 1 << 16


def _reorder_rows(rows: Rows, indices: Int64s) -> Rows:
    """Return the packed `rows` at these `indices`."""
    flats = []
    for flat, sizes in zip(rows.flats, rows.ragged_sizes, strict=True):
        values = np.split(np.asarray(flat), np.cumsum(sizes)[:-1])
        flats.append(np.concatenate([values[index] for index in indices]))
    return Rows([rows.columns[0][indices]], [*flats], rows.labels.take(indices, 1), packed=True)


class RowClient:
    def __init__(self, table: TablePlan, link: Link, lane: Lane) -> None:
        self._table = table
        self._link = link
        self._lane = lane
        self._rows_per_operation = max(MAX_OPERATION_BYTES // table.schema.row_size, 1)

    def fetch_rows(self, ids: Int64s) -> tuple[Int64s, Rows]:
        """Return those of `ids` whose rows are stored, in order, and the packed rows."""
        step = self._rows_per_operation
        parts = self._call([ReadRows(ids[start : start + step], start) for start in range(0, len(ids), step)])
        if not parts:
            return ids[:0], self._build_empty_rows()
        rows = joined([part.rows for part in parts])
        indices, order = np.unique(np.concatenate([part.indices for part in parts]), return_index=True)
        is_ordered = np.array_equal(order, np.arange(rows.size))
        return ids[indices], rows if is_ordered else _reorder_rows(rows, order)

    def update_rows(self, update: FieldUpdate) -> None:
        """`update` must be on the host."""
        table, rows, step = self._table, update.rows, self._rows_per_operation
        shard_count = np.count_nonzero(table.capacities)
        if table.spec.view and shard_count > 1:
            raise ValueError(
                f"update is not supported for table '{table.name}', which has the view {table.spec.view} and "
                f"{shard_count} shards: steps have copies on other shards that would keep their old values. "
                f"Store it in one shard, with tables.{table.name}.split or owners.count"
            )
        parts = (rows.part(start, min(step, rows.size - start)) for start in range(0, rows.size, step))
        if errors := self._call([OverwriteRows(update._replace(rows=part)) for part in parts]):
            raise errors[0]

    def clear_rows(self) -> None:
        self._call([ClearRows()])

    def iterate_ids(self, batch_size: int) -> Iterator[Int64s]:
        """Iterate over the ids of the rows that are stored now, shard by shard and oldest first."""
        spec = self._table.spec
        # Dropping a queue's stale rows renumbers the others, so its ids are listed at once.
        page_size = spec.capacity if spec.is_queue else batch_size * max(IDS_PER_PAGE // batch_size, 1)
        return self._iterate_pages(self._call([ListFirstIds(page_size)]), page_size, batch_size)

    def _iterate_pages(
        self, first_pages: Sequence[IdPage], page_size: int, batch_size: int
    ) -> Iterator[Int64s]:
        for shard_index, page in enumerate(first_pages):
            while True:
                yield from (
                    page.ids[start : start + batch_size] for start in range(0, len(page.ids), batch_size)
                )
                if not page.remaining:
                    break
                (page,) = self._call([ListMoreIds(shard_index, page.remaining, page_size)])

    def _build_empty_rows(self) -> Rows:
        schema = self._table.schema
        return Rows(
            columns=[np.empty((0, schema.record_size), np.uint8)],
            flats=[np.empty(0, np.uint8) for _ in schema.ragged],
            labels=np.empty((label_lines(False, len(schema.ragged)), 0), np.int64),
            packed=True,
        )

    def _call(self, operations: Sequence[Operation]) -> list[Any]:
        """Return the shards' results that are not None, by operation and then by shard."""
        self._link.fork_guard.check_process("use a job's table")
        return self._link.request_lock.run(self._call_locked, operations)

    def _call_locked(self, operations: Sequence[Operation]) -> list[Any]:
        lane, payload = self._lane, self._link.channel.payload

        def submit_request() -> None:
            payload.store(operations)
            lane.request_rows.set(lane.inbox.write_count)
            lane.request_count.set(lane.request_count.get() + 1)

        self._link.end_if_expired()
        self._wait_for_responses()  # The client slot's previous process may have left a request.
        # An interrupted call waits too. Otherwise its request could act on the caller's later writes.
        run_with_cleanup(submit_request, self._wait_for_responses)
        return payload.take()

    def _wait_for_responses(self) -> None:
        link = self._link

        def is_answered() -> bool:
            return all(lane.response_count.get() == lane.request_count.get() for lane in link.channel.lanes)

        link.wait("owner", is_answered, Wait(None, lambda: f"the owners to serve table '{self._table.name}'"))
