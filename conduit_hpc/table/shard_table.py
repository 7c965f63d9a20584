"""One shard behind a lock: how the threads of one process write, sample and wait for each other."""

import threading
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np

from conduit_hpc.locks import run_to_completion, run_with_cleanup
from conduit_hpc.memory import Memory
from conduit_hpc.memory.base import Int64s
from conduit_hpc.table import draws
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.episodes import EpisodeShard
from conduit_hpc.table.field_update import FieldUpdate
from conduit_hpc.table.inheritance import register_table
from conduit_hpc.table.interface import BaseTable
from conduit_hpc.table.outputs import DeviceOutputs, HostOutputs
from conduit_hpc.table.queues import EpochShard, QueueShard
from conduit_hpc.table.recipe import Lengths, Recipe
from conduit_hpc.table.row_access import FieldNames, StoredRowReader, build_empty_batch
from conduit_hpc.table.rows import Rows
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.shard import Shard
from conduit_hpc.table.spec import TableSpec
from conduit_hpc.table.waiting import Wait
from conduit_hpc.table.writer_threads import WriterThreads, list_other_threads

RECHECK_SECONDS = 0.1  # how soon a waiter notices that the other threads have ended


class ShardTable(BaseTable):
    # `_allocate` sets these, once the fields are known.
    _sink: Shard
    _recipe: Recipe
    _outputs: HostOutputs | DeviceOutputs

    def __init__(self, spec: TableSpec, memory: Memory, tag: int) -> None:
        super().__init__(spec, None, tag, writes_wait=spec.holds_writers)
        self._memory = memory
        self._judges = spec.max_staleness is not None
        self._sampled = 0  # rows, in all or in this generation
        self._last_awaited_count = 0  # the size of the last batch that was not ready
        self._writer_threads = WriterThreads()
        self._row_reader: StoredRowReader | None = None
        register_table(self)

    @property
    def dropped(self) -> int:
        return self._sink.dropped if self._schema else 0

    @property
    def inserted(self) -> int:
        return self._sink.inserted if self._schema else 0

    def __len__(self) -> int:
        return self._sink.size if self._schema else 0

    def flush(self, *, timeout: float | None = None) -> None:
        """In one process, every write has taken effect when it returns."""

    def _reset_in_child(self, fork_count: int) -> None:
        """The other threads are gone, and the child must not repeat the samples of its parent or siblings."""
        self._waiting_readers.clear()
        self._waiting_writers.clear()
        if self._schema:
            random = self._sink.random
            random[:] = draws.random_state(np.random.SeedSequence(random.tolist(), spawn_key=(fork_count,)))

    def _check_readable(self) -> None:
        if self._memory.on_device:
            self._fork_guard.check_process("use a GPU table")

    def _room(self) -> int:
        """Only writers call this, so it also notes their threads."""
        self._writer_threads.add_current_thread()
        shard = self._sink
        if not self._spec.is_queue:
            return self._spec.may_write(shard.inserted, self._sampled, shard.mass)
        if self._group_writer is not None and self._group_writer != threading.get_ident():
            return 0
        return shard.room()

    def _count_written_rows(self) -> int:
        return self._sink.inserted  # `write_count` also advances when a queue moves rows past stale ones.

    def _reserve_finals(self, finals: Rows) -> int:
        cast(EpisodeShard, self._sink).reserve_finals(finals)
        return 0  # They are no steps, so no limiter counts them.

    def _put_finals(self, finals: Rows, timeout: float | None) -> bool:
        self._sink.write(finals)
        return True

    def _check_writer(self, environments: int) -> None:
        self._spec.check_pace(self.batch_size or 1, environments)

    def _judge(self, version: int) -> None:
        self._version = max(self._version, version)
        if self._judges and self._schema and not (self._spec.epochs and self._sampled):
            self._sink.expire(self._spec.oldest_allowed(self._version))
            if self._waiting_writers:
                self._changed.notify_all()

    def _can_draw(self, count: int) -> bool:
        if self._schema is None:
            return False
        spec, shard = self._spec, self._sink
        if spec.limiter and spec.may_sample(shard.inserted) < self._sampled + count:
            return False
        return shard.size >= (spec.capacity if spec.epochs else count) if spec.is_queue else shard.mass > 0

    def _next_batch(self, batch_size: int | None, timeout: float | None, iterating: bool) -> Batch | None:
        spec = self._spec
        count = (
            batch_size
            if type(batch_size) is int and 0 < batch_size <= spec.capacity
            else spec.check_batch_size(batch_size)
        )
        if self._fork_guard.is_inherited:
            self._check_readable()
            if spec.is_queue:  # The parent would deliver the same rows again.
                self._fork_guard.check_process("remove rows from a queue")
        if spec.is_queue:
            return self._lock.run(self._dequeue_batch, count, timeout, iterating)
        batch, lengths = self._lock.run(self._sample_batch, count, timeout, iterating)
        return (
            self._recipe.finish(batch, lengths) if batch is not None and self._recipe.needs_finish else batch
        )

    def _sample_batch(
        self, count: int, timeout: float | None, iterating: bool
    ) -> tuple[Batch | None, Lengths | None]:
        if not self._can_draw(count) and not self._await_rows(count, timeout, iterating):
            return None, None
        batch_and_lengths = self._gather_batch(count, self._sink.mass)
        self._sampled += count
        if self._waiting_writers:
            self._changed.notify_all()
        return batch_and_lengths

    def _dequeue_batch(self, count: int, timeout: float | None, iterating: bool) -> Batch | None:
        """The rows leave the queue last of all, so that an error, even the transform's, loses none."""
        spec = self._spec
        if not self._can_draw(count) and not (count := self._await_rows(count, timeout, iterating)):
            return None
        if spec.epochs:
            count = min(count, spec.capacity - self._sampled % spec.capacity)
        batch, lengths = self._gather_batch(count, 1.0)
        if self._recipe.needs_finish:
            batch = self._recipe.finish(batch, lengths)
        if self._waiting_writers:
            self._changed.notify_all()  # They continue once the lock is released.
        if spec.epochs:
            rest_of_epoch = cast(EpochShard, self._sink).order[count:]
            run_to_completion(self._advance_epoch, rest_of_epoch, self._sampled + count, self._generation)
        else:
            cast(QueueShard, self._sink).consume_rows(count)
        return batch

    def _gather_batch(self, count: int, total_mass: float) -> tuple[Batch, Lengths | None]:
        shard, recipe, memory = self._sink, self._recipe, self._memory
        if memory.on_device:
            shard.store.settle()
        scale = (total_mass, shard.least_mass, self._spec.beta, memory.device)
        draw = shard.peek_rows(count)
        script, spans = shard.script(draw)
        tensors = self._outputs.gather(count, script)
        lengths = recipe.pad(tensors, spans, count, memory) if spans else None
        return Batch.of(recipe.schema.entries(tensors), draw, scale), lengths

    def _advance_epoch(self, rest_of_epoch: Int64s, sampled_count: int, generation: int) -> None:
        if sampled_count == self._spec.epochs * self.capacity:
            self._close_generation(generation)
        else:
            cast(EpochShard, self._sink).order = rest_of_epoch
            self._sampled = sampled_count

    def _leave(self, generation: int) -> None:
        if self._spec.epochs and generation == self._generation:
            self._lock.run(self._leave_locked, generation)

    def _leave_locked(self, generation: int) -> None:
        if generation == self._generation and self._sampled:
            run_to_completion(self._close_generation, generation)

    def _close_generation(self, generation: int) -> None:
        self._sink.clear()
        self._generation = generation + 1
        self._sampled = 0
        self._changed.notify_all()

    def _await_rows(self, count: int, timeout: float | None, iterating: bool) -> int:
        """Return the batch's size. A loop gets a short batch, and then 0, once no thread may write again."""
        spec, thread_id = self._spec, threading.get_ident()
        spec.check_pace(count)
        may_end = iterating and spec.holds_writers and not spec.epochs
        wait = Wait(timeout, lambda: f"a batch of {count:,} from {self._describe()}")

        def is_ready() -> bool:
            return self._can_draw(count) or (
                may_end and not self._writer_threads.may_write_again(wait.elapsed)
            )

        def wait_for_rows() -> None:
            self._waiting_readers[thread_id] = self._last_awaited_count = count
            self._changed.notify_all()
            self._wait(is_ready, wait)

        run_with_cleanup(wait_for_rows, lambda: self._waiting_readers.pop(thread_id, None))
        if self._can_draw(count):
            return count
        return min(count, len(self)) if spec.is_queue else 0

    def _is_alone(self) -> bool:
        return not list_other_threads()

    def _reader_is_starved(self) -> bool:
        return any(not self._can_draw(count) for count in list(self._waiting_readers.values()))

    def _polling_reader_is_starved(self) -> bool:
        return not self._can_draw(self._last_awaited_count)

    def _wait(self, ready: Callable[[], bool], wait: Wait) -> bool:
        while not ready():
            if wait.endless and self._is_alone() and not ready():
                raise RuntimeError(f"with no other thread, this would wait for ever for {wait.reason()}")
            self._changed.wait(min(wait.remaining(), RECHECK_SECONDS))
        return True

    def _update(self, update: Int64s) -> None:
        self._lock.run(self._update_locked, update)

    def _update_locked(self, update: Int64s) -> None:
        self._sink.update(update)
        if self._waiting_readers:
            self._changed.notify_all()

    def _get_rows(self, ids: Int64s, field_names: FieldNames) -> Batch:
        self._check_readable()
        return self._lock.run(self._read_rows, ids, field_names)

    def _read_rows(self, ids: Int64s, field_names: FieldNames) -> Batch:
        if self._schema is None:
            return build_empty_batch(self._memory.device)
        return self._get_row_reader(self._schema).read_from_shard(self._sink, ids, field_names)

    def _read_ring_rows(self, positions: Int64s, origin: int, field_names: FieldNames) -> Batch:
        if self._schema is None:
            return build_empty_batch(self._memory.device)
        if self._sink.copies:
            raise TypeError("get_ring_rows needs rows in write order, and this table has moved some")
        draw = self._sink.describe_ring_positions(positions, origin)
        return self._get_row_reader(self._schema).read_draw(self._sink, draw, field_names)

    def _get_row_reader(self, schema: Schema) -> StoredRowReader:
        if self._row_reader is None:
            self._row_reader = StoredRowReader(schema, self._memory)
        return self._row_reader

    def _update_rows(self, update: FieldUpdate) -> None:
        self._lock.run(lambda: self._sink.overwrite_rows(self._sink.find_slots(update.ids), update))

    def _scan_rows(self, batch_size: int) -> Iterator[Batch]:
        if self._schema is None:
            return iter(())
        return self._read_batches(self._lock.run(self._sink.iterate_ids, batch_size))

    def _read_batches(self, id_batches: Iterator[Int64s]) -> Iterator[Batch]:
        while (ids := self._lock.run(lambda: next(id_batches, None))) is not None:
            if len((batch := self._get_rows(ids, None)).ids):
                yield batch

    def _clear_rows(self) -> None:
        self._lock.run(self._clear_locked)

    def _clear_locked(self) -> None:
        if self._schema is None:
            return
        if self._spec.epochs and self._sampled:
            run_to_completion(self._close_generation, self._generation)
        else:
            self._sink.clear()
            self._changed.notify_all()

    def _ids_issued(self) -> int:
        return self._sink.names.issued(self._sink.write_count) if self._schema else 0

    def _describe(self) -> str:
        return self._spec.describe("the table", len(self), self.inserted, self.dropped)
