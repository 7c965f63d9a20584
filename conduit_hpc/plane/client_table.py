"""A job's table, as an actor sees it."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from conduit_hpc.locks import run_to_completion
from conduit_hpc.memory import HOST, Memory
from conduit_hpc.memory.base import Int64s
from conduit_hpc.observe.meter import clock
from conduit_hpc.plane.link import Link
from conduit_hpc.plane.row_client import RowClient
from conduit_hpc.planning.plan import TablePlan
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.field_update import FieldUpdate
from conduit_hpc.table.ids import NUMBER_MASK
from conduit_hpc.table.interface import BaseTable
from conduit_hpc.table.recognizer import ANY_ROWS, ONE_ROW
from conduit_hpc.table.row_access import FieldNames, StoredRowReader
from conduit_hpc.table.rules import Prioritized
from conduit_hpc.table.schema import Row
from conduit_hpc.table.waiting import Wait, check_timeout
from conduit_hpc.table.writer import Writer
from conduit_hpc.transport.inbox import Inbox
from conduit_hpc.transport.mailbox import MAX_MESSAGE

UPDATE_ROWS = MAX_MESSAGE // 16


class ClientTable(BaseTable):
    """Writes rows to the inbox, and sends priority updates and row requests to the owner."""

    _sink: Inbox

    def __init__(self, table: TablePlan, index: int, tag: int, link: Link) -> None:
        super().__init__(table.spec, table.schema, tag, writes_wait=True)
        self._table, self._index, self._link = table, index, link
        self._fork_guard = link.fork_guard
        self._lane = link.channel.lanes[index]
        self._sink = self._lane.inbox
        self._room = self._sink.room  # type: ignore[method-assign]  # It saves a call in each write.
        self._row_client = RowClient(table, link, self._lane)
        self._row_memory: Memory = HOST  # of the batches of `get` and `scan`
        self._wrote = link.meter.note("write", self._lane.write_totals)
        self._updated = link.meter.note("update")
        self._flush = link.meter.timed("flush", self._await_flush)
        self._next_call = 0  # the count of rows at which to call on the owner

    @property
    def dropped(self) -> int:
        self._check_process()
        return self._lane.dropped.get()

    @property
    def inserted(self) -> int:
        self._check_process()
        return self._lane.inserted.get()

    @property
    def version(self) -> int:
        """Of the weights that this client last pulled or pushed."""
        self._check_process()
        return self._version

    def __len__(self) -> int:
        """The rows in all shards, as of the owners' last round."""
        self._check_process()
        return self._lane.size.get()

    def use_version(self, version: int) -> None:
        self._version = version

    def add(
        self, row: Row, priority: Any = None, *, version: int | None = None, timeout: float | None = None
    ) -> None:
        start = clock()
        self._write(row, ONE_ROW, priority, version, timeout)
        self._finish_write(start)

    def extend(
        self, rows: Row, priorities: Any = None, *, version: int | None = None, timeout: float | None = None
    ) -> None:
        start = clock()
        self._write(rows, ANY_ROWS, priorities, version, timeout)
        self._finish_write(start)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        start = clock()
        super().update_priorities(ids, priorities)
        self._updated(start, clock())

    def flush(self, *, timeout: float | None = None) -> None:
        self._check_process()
        check_timeout(timeout)
        self._lock.run(self._flush, timeout)

    def _make_writer(self, num_envs: int | None) -> Writer:
        return ClientWriter(self, num_envs)

    def _finish_write(self, start: int) -> None:
        if self._sink.write_count >= self._next_call:
            self._call_on_owner()
        self._wrote(start, clock())

    def _call_on_owner(self) -> None:
        """With overlap, only to wake it well before the inbox is full."""
        inbox = self._sink
        if inbox.overlaps.get():
            self._next_call = inbox.write_count + inbox.capacity // 4
            if inbox.room() <= inbox.capacity * 3 // 4:
                self._link.wake_owner()
        else:
            wait = Wait(None, lambda: f"the owner of {self._link.name} to take its rows")
            self._link.wait(
                "intake", partial(inbox.has_dealt_with, inbox.write_count), wait, unless_stopping=True
            )

    def _await_flush(self, timeout: float | None) -> None:
        lane = self._lane
        flush_number = lane.flush_asked.get() + 1
        lane.flush_rows.set(self._sink.write_count)
        lane.flush_asked.set(flush_number)
        wait = Wait(timeout, lambda: f"room in {self._describe()}")
        self._wait(lambda: lane.flush_done.get() >= flush_number, wait)
        self._discard_stale_batches()

    def _discard_stale_batches(self) -> None:
        pass

    def _next_batch(self, batch_size: int | None, timeout: float | None, iterating: bool) -> Batch | None:
        self._check_process()
        raise TypeError(f"only learners sample, and this is {self._link.name}")

    def _update(self, update: Int64s) -> None:
        if not isinstance(self._spec.sampler, Prioritized):
            return
        if update.shape[1] <= UPDATE_ROWS:
            self._link.send(self._index, update.tobytes())
        else:  # Sending all messages again is idempotent, so no interrupt leaves a part of them.
            run_to_completion(self._send_update_in_parts, update)

    def _send_update_in_parts(self, update: Int64s) -> None:
        for start in range(0, update.shape[1], UPDATE_ROWS):
            self._link.send(self._index, update[:, start : start + UPDATE_ROWS].tobytes())

    @cached_property
    def _row_reader(self) -> StoredRowReader:
        return StoredRowReader(self._table.schema, self._row_memory)

    def _get_rows(self, ids: Int64s, field_names: FieldNames) -> Batch:
        stored_ids, rows = self._row_client.fetch_rows(ids)
        return self._lock.run(self._row_reader.unpack_rows, stored_ids, rows, field_names)

    def _update_rows(self, update: FieldUpdate) -> None:
        self._row_client.update_rows(update.move_to_host())

    def _scan_rows(self, batch_size: int) -> Iterator[Batch]:
        batches = (self._get_rows(ids, None) for ids in self._row_client.iterate_ids(batch_size))
        return (batch for batch in batches if len(batch.ids))

    def _clear_rows(self) -> None:
        self._row_client.clear_rows()

    def _check_process(self) -> None:
        self._fork_guard.check_process("use a job's table")

    def _check_writer(self, environments: int) -> None:
        self._sink.ensure_capacity(2 * environments)  # A step, and a final observation for each environment.

    def _ids_issued(self) -> int:
        return NUMBER_MASK  # Only the owners know, and they drop what they do not hold.

    def _wait(self, ready: Callable[[], bool], wait: Wait) -> bool:
        reason = "room" if self._sink.is_held_back() else "intake"
        self._link.wait(reason, lambda: ready() or self._is_cut_off(), wait, self._lock)
        return ready()

    def _is_cut_off(self) -> bool:
        """A stop ends a wait only where a writer could be kept waiting for ever."""
        return self._spec.holds_writers and self._link.is_stopping() and not self._lane.drains.get()

    def _describe(self) -> str:
        return self._spec.describe(f"table '{self._table.name}'", len(self), self.inserted, self.dropped)


class ClientWriter(Writer):
    _table: ClientTable

    def add(
        self,
        step: Row,
        terminated: Any = False,
        truncated: Any = False,
        final_obs: Any = None,
        priority: Any = None,
        mask: Any = None,
        *,
        version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        start = clock()
        Writer.add(
            self, step, terminated, truncated, final_obs, priority, mask, version=version, timeout=timeout
        )
        self._table._finish_write(start)

    def extend(self, *arguments: Any, **options: Any) -> None:
        start = clock()
        super().extend(*arguments, **options)
        self._table._finish_write(start)
