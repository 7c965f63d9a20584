"""The interface that a table has in one process and in a job: its checks, and how writes wait."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from conduit_hpc.fork import ForkGuard
from conduit_hpc.locks import InterruptSafeLock, retry_action, run_to_completion, run_with_cleanup
from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.table import priorities as row_priorities
from conduit_hpc.table import updates
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.checks import whole_number
from conduit_hpc.table.field_update import FieldUpdate, build_field_update
from conduit_hpc.table.ids import convert_ids
from conduit_hpc.table.recipe import rewards_are_summed
from conduit_hpc.table.recognizer import ANY_ROWS, ONE_ROW
from conduit_hpc.table.row_access import FieldNames
from conduit_hpc.table.rows import Rows, label_lines, labels_of
from conduit_hpc.table.rules import Fifo, Limiter, Sampler, View
from conduit_hpc.table.schema import Row, Schema
from conduit_hpc.table.shard import NO_PRIORITIES
from conduit_hpc.table.sink import Sink
from conduit_hpc.table.spec import UNLIMITED, TableSpec
from conduit_hpc.table.waiting import Wait, check_timeout
from conduit_hpc.table.writer import Streams, Writer


class BaseTable(ABC):
    _sink: Sink

    def __init__(self, spec: TableSpec, schema: Schema | None, tag: int, *, writes_wait: bool) -> None:
        self._spec, self._schema, self._tag, self._writes_wait = spec, schema, tag, writes_wait
        self._lock = InterruptSafeLock()
        self._changed = self._lock.create_condition()
        self._fork_guard = ForkGuard()
        self._waiting_readers: dict[int, int] = {}  # the batch size that each thread waits for
        self._waiting_writers: set[int] = set()  # threads
        self._group_writer: int | None = None  # the thread that has written only a part of a queue's group
        self._version = 0  # for writes that name none
        self._judges = False  # whether it drops stale rows itself
        self._generation, self._iterated = 0, -1  # the one being read, and the one that a loop last began
        self._streams = Streams()

    @property
    def capacity(self) -> int:
        return self._spec.capacity

    @property
    def batch_size(self) -> int | None:
        return self._spec.batch_size

    @property
    def sampler(self) -> Sampler:
        return self._spec.sampler

    @property
    def limiter(self) -> Limiter | None:
        return self._spec.limiter

    @property
    def view(self) -> View | None:
        return self._spec.view

    def add(
        self, row: Row, priority: Any = None, *, version: int | None = None, timeout: float | None = None
    ) -> None:
        """Copies one row in. Without a priority, it gets the highest so far."""
        self._write(row, ONE_ROW, priority, version, timeout)

    def extend(
        self, rows: Row, priorities: Any = None, *, version: int | None = None, timeout: float | None = None
    ) -> None:
        """Copies in rows that share a leading axis."""
        self._write(rows, ANY_ROWS, priorities, version, timeout)

    def writer(self, num_envs: int | None = None) -> Writer:
        """A writer of episodes, for one environment or, with a leading axis, for `num_envs`."""
        if not self._spec.view:
            raise TypeError("a writer needs a table with a view, such as Transitions(); use add or extend")
        self._check_writable()
        return self._make_writer(num_envs)

    def sample(self, batch_size: int | None = None, *, timeout: float | None = None) -> Batch:
        """The next batch. It is the caller's to keep or change."""
        if timeout is not None:
            check_timeout(timeout)
        return self._next_batch(batch_size, timeout, False)  # type: ignore[return-value]

    def __iter__(self) -> Iterator[Batch]:
        """Batches for as long as there are any. With `Epochs`, those of one generation."""
        self._leave(self._iterated)
        self._iterated = generation = self._generation
        try:
            while self._generation == generation:
                self._iterated = -1  # If the call raises, the next loop continues this generation.
                batch = self._next_batch(None, None, True)
                self._iterated = generation
                if batch is None:
                    return
                yield batch
        finally:
            if self._iterated == generation:
                self._leave(generation)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Sets the priorities of rows by `batch.ids`. Rows that have been evicted since are skipped."""
        if self._fork_guard.is_inherited:
            self._check_writable()
        update = updates.checked(ids, priorities, self._spec.max_priority, self._tag, self._ids_issued())
        if update.size:
            self._update(update)

    def get(self, ids: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """A batch of these rows as they are stored, in order. It leaves out evicted rows and the id -1.

        `fields` selects top-level fields by name.
        """
        if fields is not None:
            fields = (fields,) if isinstance(fields, str) else tuple(fields)
        return self._get_rows(convert_ids(ids, self._tag, self._ids_issued()), fields)

    def update(self, ids: Any, fields: Row) -> None:
        """Overwrite some `fields`, with one value for each id. It skips evicted rows and the id -1."""
        self._check_writable()
        ids = convert_ids(ids, self._tag, self._ids_issued())
        if self._schema is not None:
            update = build_field_update(self._schema, ids, fields, rewards_are_summed(self._spec))
            if update.rows.size:
                self._update_rows(update)

    def scan(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Iterate once over the stored rows, oldest first, as `get` returns them. It consumes nothing."""
        if batch_size is None and self.batch_size is None:
            raise ValueError("pass a batch size to scan(), or give the table a batch_size")
        return self._scan_rows(
            whole_number("batch_size", self.batch_size if batch_size is None else batch_size)
        )

    def clear(self) -> None:
        """Remove all rows. Their ids stay invalid."""
        self._check_writable()
        self._clear_rows()

    def _check_writable(self) -> None:
        self._fork_guard.check_process("write to a table")

    def _write(
        self, rows: Row, expected: int, priorities: Any, version: int | None, timeout: float | None
    ) -> None:
        if self._spec.view:
            raise TypeError(f"a table with the view {self._spec.view} is written through table.writer()")
        if self._fork_guard.is_inherited:
            self._check_writable()
        version = self._version if version is None else whole_number("version", version, least=0)
        if timeout is not None:
            check_timeout(timeout)
        if priorities is not None:
            priorities = row_priorities.checked(priorities, self._spec.max_priority)
            if expected == ONE_ROW:
                row_priorities.check_count(priorities, 1)
            expected = expected or len(priorities)
        lock = self._lock
        if self._schema and (priorities is None or expected) and not lock.is_owned():
            # This inlines `lock.run` and `run_to_completion`, whose calls would add a quarter to an `add`.
            start = None
            try:
                lock.acquire()
                start = self._sink.write_count
                is_written = self._write_packed(rows, expected, priorities, version, start)
                lock.release()
            except BaseException:
                if lock.is_owned():
                    try:
                        if start is not None:
                            retry_action(self._write_packed, rows, expected, priorities, version, start)
                    finally:
                        lock.release()
                raise
            if is_written:
                return
        lock.run(self._convert_and_write, rows, expected, priorities, version, timeout)

    def _convert_and_write(
        self, rows: Row, expected: int, priorities: Floats | None, version: int, timeout: float | None
    ) -> None:
        schema = self._schema or Schema.like(rows, batched=expected != ONE_ROW)
        converted_rows = self._conform(schema, rows, expected, priorities, version)
        if self._schema is None:
            self._allocate(schema)
        self._put(converted_rows, version, timeout)

    def _write_packed(
        self, rows: Row, expected: int, priorities: Floats | None, version: int, start: int
    ) -> bool:
        """The fast path, which is idempotent. `start` is the sink's `write_count` before the first call.

        It returns False, and has changed nothing, if the rows need a conversion or a wait.
        """
        sink = self._sink
        if sink.write_count == start:
            count = sink.try_pack(rows, expected, self._room() if self._writes_wait else UNLIMITED)
            if not count:
                return False
            sink.commit(count, NO_PRIORITIES if priorities is None else priorities, version)
        if self._judges or self._waiting_readers:
            self._announce_write(version)
        return True

    def _announce_write(self, version: int) -> None:
        if self._judges:
            self._judge(version)
        if self._waiting_readers:
            self._changed.notify_all()

    def _conform(
        self, schema: Schema, rows: Row, expected: int, priorities: Floats | None, version: int
    ) -> Rows:
        columns, flats, sizes = schema.conform(rows, batched=expected != ONE_ROW)
        if priorities is not None:
            row_priorities.check_count(priorities, len(columns[0]))
        lines = label_lines(self._spec.view is not None, len(flats))
        labels = labels_of(
            lines, len(columns[0]), NO_PRIORITIES if priorities is None else priorities, version
        )
        if flats:
            labels[-len(flats) :] = sizes
        return Rows(columns, flats, labels)

    def _put(self, rows: Rows, version: int, timeout: float | None) -> bool:
        """Write the rows, and wait for free capacity if necessary. False if a stopping job ends the wait."""
        if not rows.size:
            self._announce_write(version)
            return True
        rows = rows.within_reach_of(self._sink.device)
        if run_to_completion(self._write_if_free, rows, version, self._count_written_rows()):
            return True
        return run_with_cleanup(lambda: self._write_in_parts(rows, version, timeout), self._end_group)

    def _write_if_free(self, rows: Rows, version: int, start: int) -> bool:
        """Write all the rows or none. It is idempotent, given `_count_written_rows()` as `start`."""
        if self._count_written_rows() == start:
            if self._writes_wait and self._room() < rows.size:
                if self._judges and self._spec.is_queue:  # A newer version may drop enough stale rows.
                    self._judge(version)
                if self._room() < rows.size:
                    return False
            self._sink.write(rows)
        self._announce_write(version)
        return True

    def _write_in_parts(self, rows: Rows, version: int, timeout: float | None) -> bool:
        count, capacity, written_count = rows.size, self._sink.capacity, 0
        is_group = isinstance(self._spec.sampler, Fifo) and count <= (self.batch_size or capacity)

        def count_required_rows() -> int:
            """A group or a write that may fail waits for all its rows, unless that could never end."""
            if written_count or self._reader_is_starved():
                return 1
            if is_group and count <= capacity and not (wait.endless and self._polling_reader_is_starved()):
                return count
            if wait.endless:
                return count if self._is_alone() else 1
            return count if count <= capacity else 1

        wait = Wait(
            timeout, lambda: f"room in {self._describe()}; {written_count:,} of {count:,} rows are written"
        )
        while written_count < count and self._await_room(count_required_rows, wait):
            part = rows.part(written_count, min(count - written_count, self._room()))
            if is_group:
                self._group_writer = threading.get_ident()
            self._sink.write(part)
            written_count += part.size
            self._announce_write(version)
        return written_count == count

    def _end_group(self) -> None:
        if self._group_writer == threading.get_ident():
            self._group_writer = None
            if self._lock.is_owned():
                self._changed.notify_all()

    def _make_writer(self, num_envs: int | None) -> Writer:
        return Writer(self, num_envs)

    def _reserve_finals(self, finals: Rows) -> int:
        """Prepare for final observations that follow a step, and return the free rows that they need."""
        return finals.size

    def _put_finals(self, finals: Rows, timeout: float | None) -> bool:
        return self._put(finals, 0, timeout)

    def _await_room(self, count_required_rows: Callable[[], int], wait: Wait) -> bool:
        thread_id = threading.get_ident()

        def wait_for_room() -> bool:
            self._waiting_writers.add(thread_id)
            return self._wait(lambda: self._room() >= count_required_rows(), wait)

        return run_with_cleanup(wait_for_room, lambda: self._waiting_writers.discard(thread_id))

    def _count_written_rows(self) -> int:
        """A counter that only writes advance."""
        return self._sink.write_count

    def _room(self) -> int:
        return self._sink.room()

    def _allocate(self, schema: Schema) -> None:
        """Makes the sink of a table whose first row fixes its fields."""
        raise NotImplementedError

    def _judge(self, version: int) -> None:
        """Takes note of a version, and drops the rows that are now stale."""
        raise NotImplementedError

    def _leave(self, generation: int) -> None:  # noqa: B027
        """Discards the rest of this generation, if it has been begun and not finished."""

    def _reader_is_starved(self) -> bool:
        return False

    def _polling_reader_is_starved(self) -> bool:
        """Whether the last batch that a reader had to wait for still needs more rows."""
        return False

    def _is_alone(self) -> bool:
        """Whether nobody else could make room."""
        return False

    def _check_writer(self, environments: int) -> None:  # noqa: B027
        """Refuses one whose steps could never get past the limiter."""

    @property
    @abstractmethod
    def dropped(self) -> int:
        """The rows that `max_staleness` has dropped."""

    @property
    @abstractmethod
    def inserted(self) -> int:
        """The rows that it has ever taken in."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def flush(self, *, timeout: float | None = None) -> None:
        """Returns once the caller's rows and priority updates have taken effect."""

    @abstractmethod
    def _next_batch(self, batch_size: int | None, timeout: float | None, iterating: bool) -> Batch | None:
        """If there will be none, it returns None when `iterating`, and otherwise raises EOFError."""

    @abstractmethod
    def _get_rows(self, ids: Int64s, field_names: FieldNames) -> Batch: ...

    @abstractmethod
    def _update_rows(self, update: FieldUpdate) -> None: ...

    @abstractmethod
    def _scan_rows(self, batch_size: int) -> Iterator[Batch]: ...

    @abstractmethod
    def _clear_rows(self) -> None: ...

    @abstractmethod
    def _update(self, update: Int64s) -> None: ...

    @abstractmethod
    def _ids_issued(self) -> int: ...

    @abstractmethod
    def _wait(self, ready: Callable[[], bool], wait: Wait) -> bool:
        """Lets go of the lock until `ready()`. False if a stopping job has ended the wait."""

    @abstractmethod
    def _describe(self) -> str: ...
