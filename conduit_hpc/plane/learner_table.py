"""A job's table, as a learner sees it.

A sample has two steps. Under the lock, it converts delivered slots into batches and appends them to a ready
queue. It then commits by popping one, as its last action. So an exception before that loses no batch: an
unfinished conversion is repeated, and `_restore_invariants` rebuilds whatever derives from the counters.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import torch

from conduit_hpc.locks import retry_action, run_to_completion, run_with_cleanup
from conduit_hpc.memory import memory_on
from conduit_hpc.memory.base import Int64s
from conduit_hpc.observe.meter import clock, guard_note
from conduit_hpc.plane.client_table import ClientTable
from conduit_hpc.plane.link import Link
from conduit_hpc.plane.minibatch_update import (
    apply_update_to_batch,
    check_update_is_applicable,
    is_update_applicable,
)
from conduit_hpc.plane.slot_inheritance import register_slot_holder
from conduit_hpc.plane.slots import DeviceSlots, HostSlots
from conduit_hpc.planning.plan import TablePlan
from conduit_hpc.table import draws
from conduit_hpc.table.batch import Batch
from conduit_hpc.table.field_update import FieldUpdate
from conduit_hpc.table.row_access import FieldNames
from conduit_hpc.table.rules import Fifo
from conduit_hpc.table.waiting import Wait
from conduit_hpc.transport.landing import END, Landing

Result = TypeVar("Result")


def _run_in_default_grad_mode(action: Callable[[], object]) -> None:
    """Tensors and views remember the grad mode that they were made in, and a later call may return them."""
    if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
        action()
        return
    default_mode = torch.inference_mode(False)  # It also enables gradients.

    def enter_and_run() -> None:
        default_mode.__enter__()
        action()

    def leave_mode() -> None:
        with suppress(AttributeError):  # An interrupt came before the mode was entered.
            default_mode.__exit__(None, None, None)

    run_with_cleanup(enter_and_run, leave_mode)


class LearnerTable(ClientTable):
    """It also returns the batches that the owner has delivered."""

    def __init__(
        self,
        table: TablePlan,
        index: int,
        tag: int,
        link: Link,
        landing: Landing,
        slots: HostSlots | DeviceSlots,
        device: torch.device,
        has_actors: bool,
    ) -> None:
        super().__init__(table, index, tag, link)
        self._landing, self._slots, self.device, self._has_actors = landing, slots, device, has_actors
        self._row_memory = memory_on(device)
        self._check_not_capturing = slots.check_not_capturing if isinstance(slots, DeviceSlots) else None
        self._minibatches = 0  # read of this generation, including the ready ones
        self._has_run_dry = False
        self._is_end_pending = False  # It has read the end of the data, and no call has reported that.
        # After a training step the caches are cold, and making or freeing a second batch costs a fraction of
        # the first. So that is done in bursts, and most calls find a batch ready.
        self._ready: deque[Batch] = deque()
        self._last_burst: list[Batch] = []
        self._sampled = link.meter.note("sample", self._lane.sample_totals)
        self._is_fifo = isinstance(table.spec.sampler, Fifo)
        # Owners need the count for a Fifo's checkpoints, and to keep synchronous learners in step on `clear`.
        self._publishes_taken = self._is_fifo or (table.spec.epochs > 0 and table.learners > 1)
        self._valid_from = 0  # `Landing.valid_from`, as of the last discard
        self._note_if_valid = guard_note(self._sampled, landing.valid_from, self._valid_from)
        self._has_fast_path = isinstance(slots, HostSlots) and not self._publishes_taken
        self._take_over()
        if isinstance(slots, HostSlots):
            register_slot_holder(self)

    def _take_over(self) -> None:
        """From the seat's last learner, it gets a queue's untaken batches. A begun generation is spent."""
        landing = self._landing
        landing.stop_waiting()
        self._granted = landing.granted.get()
        self._discarded = landing.discarded.get()
        filled = landing.filled.get()
        self._read = landing.taken.get() + self._discarded if self._is_fifo else filled
        self._reset_slots()
        self._generation = landing.generation.get()
        if self._spec.epochs and filled:
            last = landing.headers[landing.order[(filled - 1) % landing.slots]]
            if last[0] != END and last[-1] >= self._generation:
                self._end_generation()

    @property
    def last_version(self) -> int:
        return self._landing.version.get()

    @property
    def taken(self) -> int:
        return self._read - self._discarded - len(self._ready)

    @property
    def is_in_use(self) -> bool:
        return self._granted > 0 or self._landing.is_owed

    @property
    def has_ended(self) -> bool:
        """Whether a stopping job has no more batches for this learner."""
        counts_all = self._spec.is_queue or self._table.independent
        return self._landing.has_ended(self._read - len(self._ready) if counts_all else self.taken)

    @property
    def has_no_more_generations(self) -> bool:
        return self._has_run_dry and self._spec.epochs > 0 and self._has_actors

    def tell_taken(self, upcoming_count: int = 0) -> None:
        """`upcoming_count` ready batches are about to be returned."""
        taken = self._minibatches - len(self._ready) if self._spec.epochs else self.taken
        self._landing.taken.set(taken + upcoming_count)

    def use_version(self, version: int) -> None:
        super().use_version(version)
        self._landing.version.set(version)

    # Sampling

    def sample(self, batch_size: int | None = None, *, timeout: float | None = None) -> Batch:
        # The fast path of `_next_batch`. It runs on cold caches, so it touches as few objects as it can.
        if self._ready and self._has_fast_path and batch_size is None and timeout is None:
            start = clock()
            if self._note_if_valid(start, clock()):
                try:
                    return self._ready.popleft()
                except IndexError:  # Another thread has taken it.
                    pass
        return super().sample(batch_size, timeout=timeout)

    def _next_batch(self, batch_size: int | None, timeout: float | None, iterating: bool) -> Batch | None:
        if self._fork_guard.is_inherited:
            self._check_process()
        if batch_size is not None and batch_size != self._table.batch_size:
            raise ValueError(
                f"table '{self._table.name}' prepares batches of {self._table.batch_size}, "
                f"not {batch_size!r}: set tables.{self._table.name}.batch_size"
            )
        if self._check_not_capturing:
            self._check_not_capturing()
        start = clock()
        try:
            while True:
                if self._ready:
                    if self._publishes_taken:  # first, so that a concurrent `clear` sees it or is seen
                        self.tell_taken(1)
                    if self._note_if_valid(start, clock()):
                        try:
                            return self._ready.popleft()
                        except IndexError:  # Another thread has taken it.
                            continue
                if end_reason := self._lock.run(self._run_guarded, self._prepare_batches, timeout, iterating):
                    break
        except BaseException:
            retry_action(self._lock.run, self._retract_batch)
            self._sampled(start, clock())
            raise
        self._sampled(start, clock())
        self._is_end_pending = False
        if iterating:
            return None
        raise EOFError(end_reason)

    def _prepare_batches(self, timeout: float | None, iterating: bool) -> str | None:
        """Make at least one batch ready, or return why there is none."""
        landing, wait, generation = self._landing, None, self._generation
        while True:
            self._discard_cleared_batches()
            if self._ready:
                return None
            if self._is_end_pending:
                return f"table '{self._table.name}' has no more batches, and nobody is left to write to it"
            if self._spec.epochs:
                if self._is_generation_complete():
                    self._end_generation()
                if iterating and self._generation != generation:
                    return "the generation has ended"
            if landing.filled.get() > self._read:
                _run_in_default_grad_mode(self._read_burst)
            elif not self._await_batch(wait := wait or Wait(timeout, self._describe_delay)):
                return "the job is stopping: another learner has returned, or a signal asked for it"

    def _read_burst(self) -> None:
        landing, makes_bursts = self._landing, self._table.grain.bursts
        self._last_burst = []
        self._slots.reclaim()
        burst = self._read_slots(landing.steps.get() if makes_bursts else 1)
        if len(burst) > 1:
            self._last_burst = burst
        if not burst:
            self._read_end()
        elif makes_bursts or self._granted - self._read <= landing.prefetch.get() - landing.steps.get():
            self._grant()

    def _read_slots(self, max_count: int) -> list[Batch]:
        """Make up to `max_count` batches ready, from the slots before the next END, and return them."""
        landing, read_count = self._landing, self._read
        filled_count = landing.filled.get()
        batches: list[Batch] = []
        may_be_stale = self._spec.max_staleness is not None and not self._spec.is_queue
        # This follows the load of `filled`, so that no newer batch is mixed with cleared ones.
        if self._discard_cleared_batches():
            return batches
        while len(batches) < max_count and read_count < filled_count:
            slot = landing.order[read_count % landing.slots]
            row_count, mass, least_mass, generation = landing.headers[slot].tolist()
            if generation < self._generation or (may_be_stale and self._is_stale(slot, int(row_count))):
                self._slots.give_back(slot)
            elif row_count == END:
                break
            else:
                batches.append(self._build_batch(slot, int(row_count), mass, least_mass))
            read_count += 1
        self._commit_read(read_count, batches)
        return batches

    def _is_stale(self, slot: int, row_count: int) -> bool:
        if row_count == END:
            return False
        versions = self._landing.draws[slot, draws.VERSION, :row_count]
        return bool(versions.min() < self._spec.oldest_allowed(self._version))

    def _build_batch(self, slot: int, row_count: int, mass: float, least_mass: float) -> Batch:
        landing, form = self._landing, self._table.delivered
        draw = landing.draws[slot, :, :row_count].copy()
        shapes = form.shapes(landing.shapes[slot].tolist()) if form.axes else None
        tensors = self._slots.tensors(slot, row_count, shapes)
        batch = Batch.of(form.schema.entries(tensors), draw, (mass, least_mass, self._spec.beta, self.device))
        if form.axes:
            form.separate_lengths(batch)
        return batch

    def _commit_read(self, read_count: int, batches: list[Batch]) -> None:
        """Advance to `read_count`. The slots before it have become these `batches`, or are discarded."""
        discarded_count = self._discarded + read_count - self._read - len(batches)
        minibatch_count = self._minibatches + len(batches)
        has_discarded = discarded_count > self._discarded
        remaining_batches = iter(batches)  # A second `extend` finds it exhausted.

        def advance_counters() -> None:
            self._read = read_count
            self._discarded = discarded_count
            self._minibatches = minibatch_count
            self._ready.extend(remaining_batches)

        run_to_completion(advance_counters)
        if has_discarded:
            self._landing.discarded.set(discarded_count)

    def _read_end(self) -> None:
        """If the next slot holds END, end a generation that `clear` has removed, or else the data."""
        landing, end_index = self._landing, self._read
        slot = landing.order[end_index % landing.slots]
        if end_index == landing.filled.get():
            return
        row_count, _, _, generation = landing.headers[slot].tolist()
        if row_count != END or generation < self._generation:
            return
        if self._generation < landing.valid_generation.get():
            return self._end_generation()  # The slot is then discarded, as one of an old generation.

        def consume_end() -> None:
            self._has_run_dry = self._is_end_pending = True
            self._commit_read(end_index + 1, [])

        self._slots.give_back(slot)
        run_to_completion(consume_end)

    def _grant(self, least: int = 0) -> None:
        """The first ready batch counts as taken, since the caller is about to return it."""
        landing = self._landing
        depth = max(landing.prefetch.get(), least)
        granted_count = self._read - max(len(self._ready) - 1, 0) + depth
        while self._granted < granted_count:
            landing.order[self._granted % landing.slots] = self._slots.empty_slot()
            self._granted += 1
        landing.granted.set(self._granted)

    def _await_batch(self, wait: Wait) -> bool:
        """Return False if the job is stopping, and has no more batches."""
        landing = self._landing

        def has_landed() -> bool:
            return bool(self._ready) or landing.filled.get() > self._read

        def request_batch() -> bool:
            if not self._ready:
                self._grant(1)  # Another thread may have taken ours.
                landing.waiting.set(self._read + 1)
                if wait.endless or self._has_actors:  # Otherwise, it may yet write the rest itself.
                    landing.blocked.set(self._read + 1)
            return has_landed() or (self.has_ended and self._link.is_stopping())

        self._link.wait("batch", request_batch, wait, self._lock)
        landing.stop_waiting()
        return has_landed()

    def _describe_delay(self) -> str:
        size, batch_size = len(self), self._table.batch_size
        reason = f"a batch of {batch_size:,} from {self._describe()}"
        if (
            size >= max(self._spec.min_size, batch_size)
            and self._table.learners > 1
            and not self._table.independent
        ):
            reason += "; no learner gets far ahead of the others, so all must sample it"
        return reason

    # Recovery from an exception

    def _run_guarded(self, action: Callable[..., Result], *arguments: Any) -> Result:
        """Run an `action` that changes the counters or the slots. The caller holds the lock."""
        try:
            return action(*arguments)
        except BaseException:
            retry_action(self._restore_invariants)
            raise

    def _restore_invariants(self) -> None:
        self._landing.stop_waiting()
        self._reset_slots()
        self._publish_position()
        self._landing.granted.set(self._granted)

    def _reset_slots(self) -> None:
        landing = self._landing
        self._slots.reset(
            {landing.order[index % landing.slots] for index in range(self._read, self._granted)}
        )

    def _publish_position(self) -> None:
        self.tell_taken()
        self._landing.discarded.set(self._discarded)
        self._landing.generation.set(self._generation)

    def _retract_batch(self) -> None:
        """Follows a sample that raised. A later call may have another weight version or another stream."""
        if self._ready and not self._table.grain.bursts:
            if self._spec.is_queue:
                self._slots.synchronize()
            else:
                self._discard_ready()
        self._publish_position()

    def _prepare_fork(self) -> Callable[[], None]:
        detach_slots = cast(HostSlots, self._slots).prepare_fork()

        def reset_in_child() -> None:
            self._has_fast_path = False  # which does not check the process
            detach_slots()

        return reset_in_child

    # Generations and discards

    def _is_generation_complete(self) -> bool:
        """Such a generation ends in the next call, so that nothing follows the commit of a sample."""
        return self._minibatches == self._table.minibatches and not self._ready

    def _leave(self, generation: int) -> None:
        if self._spec.epochs and not self._fork_guard.is_inherited:
            self._lock.run(self._run_guarded, self._leave_locked, generation)

    def _leave_locked(self, generation: int) -> None:
        is_cleared = self._generation < self._landing.valid_generation.get()
        is_begun = generation == self._generation and self._minibatches > 0
        if is_begun or is_cleared or self._is_generation_complete():
            self._end_generation()

    def _end_generation(self) -> None:
        next_generation = self._generation + 1

        def start_next_generation() -> None:
            self._discard_ready()
            self._minibatches = 0
            self._generation = next_generation

        run_to_completion(start_next_generation)
        self._publish_position()

    def _discard_ready(self) -> None:
        ready, discarded_count, minibatch_count = self._ready, self._discarded, self._minibatches

        def replace_queue() -> None:
            self._ready = deque()  # From here on, no other thread can pop from `ready`.
            self._discarded = discarded_count + len(ready)
            self._minibatches = minibatch_count - len(ready)

        run_to_completion(replace_queue)

    def _discard_batches(self, end_index: int) -> None:
        """Discard the untaken batches that were delivered before the one at `end_index`.

        Newer ready batches go with them. A queue has none, since it reads no slot before it has done this.
        """
        landing = self._landing
        if self._read - len(self._ready) >= end_index:
            return
        self._discard_ready()
        for index in range(self._read, end_index):
            self._slots.give_back(landing.order[index % landing.slots])
        self._commit_read(max(self._read, end_index), [])
        self._publish_position()

    def _discard_cleared_batches(self) -> bool:
        """Return whether the table has been cleared since the last call."""
        valid_from = self._landing.valid_from.get()
        if valid_from == self._valid_from:
            return False
        self._discard_batches(valid_from)
        self._note_if_valid = guard_note(self._sampled, self._landing.valid_from, valid_from)
        self._valid_from = valid_from
        return True

    def _discard_stale_batches(self) -> None:
        if self._granted and not self._spec.is_queue:
            self._run_guarded(self._discard_batches, self._lane.stale.get())
            self._run_guarded(self._grant)

    # Row access

    def _get_rows(self, ids: Int64s, field_names: FieldNames) -> Batch:
        self._release_generation()
        return super()._get_rows(ids, field_names)

    def _scan_rows(self, batch_size: int) -> Iterator[Batch]:
        self._release_generation()
        return super()._scan_rows(batch_size)

    def _release_generation(self) -> None:
        """The owners keep a generation's rows readable until every learner has ended it."""
        if self._spec.epochs and self._is_generation_complete():
            self._leave(self._generation)

    def _update_rows(self, update: FieldUpdate) -> None:
        update = update.move_to_host()
        if self._spec.epochs and 0 < self._minibatches - len(self._ready) < self._table.minibatches:
            check_update_is_applicable(self._table, update)
        run_to_completion(self._apply_update, update)

    def _apply_update(self, update: FieldUpdate) -> None:
        super()._update_rows(update)
        if self._spec.epochs:
            self._lock.run(self._run_guarded, self._update_prefetched_minibatches, update)
        else:
            self._lock.run(self._discard_stale_batches)

    def _update_prefetched_minibatches(self, update: FieldUpdate) -> None:
        """An epoch returns each row once, so its minibatches cannot be discarded and drawn again."""
        if not is_update_applicable(self._table, update):
            return
        _run_in_default_grad_mode(partial(self._read_slots, self._landing.slots))
        for batch in self._ready.copy():
            apply_update_to_batch(self._table.schema, update, batch)
        self._slots.synchronize()
