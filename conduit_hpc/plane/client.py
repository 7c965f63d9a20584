"""What an actor's or a learner's function is given."""

import time
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from conduit_hpc.locks import InterruptSafeLock, retry_action, run_to_completion
from conduit_hpc.observe.progress import encode_scalars
from conduit_hpc.plane import weights
from conduit_hpc.plane.checkpoint_slot import CheckpointSlot
from conduit_hpc.plane.client_table import ClientTable
from conduit_hpc.plane.idle import IdleDetector
from conduit_hpc.plane.keyed import Counter, KeyedTable
from conduit_hpc.plane.learner_table import LearnerTable
from conduit_hpc.plane.link import Link
from conduit_hpc.plane.state import decode_state, encode_state
from conduit_hpc.plane.ticket import Ticket
from conduit_hpc.planning.job import Job
from conduit_hpc.table.checks import whole_number
from conduit_hpc.table.waiting import Wait, check_timeout
from conduit_hpc.transport.channel import Notice
from conduit_hpc.transport.mailbox import LOG, MAX_MESSAGE
from conduit_hpc.transport.noticeboard import Noticeboard
from conduit_hpc.transport.tensor_block import view_tensors
from conduit_hpc.transport.weight_buffers import WeightBuffers

if TYPE_CHECKING:
    from mpi4py import MPI

LAST_VERSION_SECONDS = 5.0  # that a pull waits, after the learners' return, for a version in transit


class Plane:
    """One client's view of the job. `rank`, `size` and `comm` are those of its own role."""

    def __init__(
        self,
        ticket: Ticket,
        size: int,
        comm: "MPI.Intracomm",
        link: Link,
        tables: Mapping[str, ClientTable],
        seed: int,
        job: Job,
    ) -> None:
        seat = ticket.seat
        self.role, self.rank, self.size, self.comm = seat.role, seat.index, size, comm
        self.device, self.seed, self.output, self.params = (
            torch.device(seat.device),
            seed,
            ticket.output,
            job.params,
        )
        self._link = link
        self._tables = tables
        self._check_process = partial(link.fork_guard.check_process, "use a plane")
        self._read = [table for table in tables.values() if isinstance(table, LearnerTable)]
        counter = Counter(Noticeboard(ticket.counter), link) if ticket.counter else None
        self._keyed = {name: KeyedTable(name, counter, link) for name in job.keyed if counter}
        self._weight_buffers = WeightBuffers(ticket.weight_buffers)
        self._checkpoint_slot = CheckpointSlot(ticket.checkpoint_slot) if ticket.checkpoint_slot else None
        self._restored_buffer = Noticeboard(ticket.restored) if ticket.restored else None
        # These order the threads of this process. A lock of each kind keeps a push from waiting for a pull.
        self._push_lock = InterruptSafeLock()
        self._pull_lock = InterruptSafeLock()
        self._checkpoint_lock = InterruptSafeLock()
        self._timed_push = link.meter.timed("push", self._push)
        self._timed_pull = link.meter.timed("pull", self._pull)
        self._timed_checkpoint = link.meter.timed("checkpoint", self._await_checkpoint)
        self._is_synchronous = size > 1 and not job.learners.independent
        self._idle_detector = IdleDetector(is_synchronous=self._is_synchronous)
        self._pushed_version = max([ticket.version, *(table.last_version for table in self._read)])
        if self.role == "learner":
            if self.rank == 0:  # Its predecessor may have died right after a commit.
                self._pushed_version = self._weight_buffers.get_version()
            self._use_version(self._pushed_version)

    def table(self, name: str) -> ClientTable:
        # In a forked child, the table's calls raise instead of this lookup. Gymnasium's workers pass a
        # step's error to their parent, but an error in the factory of an environment only breaks their pipe.
        if name not in self._tables:
            raise ValueError(f"the job has no table '{name}', only {', '.join(self._tables)}")
        return self._tables[name]

    def keyed(self, name: str) -> KeyedTable:
        self._check_process()
        if name not in self._keyed:
            raise ValueError(f"the job has no keyed table '{name}'")
        return self._keyed[name]

    @property
    def running(self) -> bool:
        """False when the job is stopping. Learners that sample all see that after the same batch."""
        self._check_process()
        if self._read:
            self._idle_detector.record_read(sum(table.taken for table in self._read), time.monotonic())
        if not self._link.is_stopping():
            return not any(table.has_no_more_generations for table in self._read)
        sampled = [table for table in self._read if table.is_in_use]
        if not sampled or any(table.has_ended for table in sampled):
            return False
        return not self._idle_detector.is_idle()

    def push_weights(self, source: weights.Weights) -> int:
        """Publish the next version and return its number. Only the first learner's `source` is used.

        Synchronous learners all call it. Any other independent learner gets the newest published version.
        """
        self._check_process()
        if self.role != "learner":
            raise TypeError(f"only learners push weights, and this is {self._link.name}")
        weights.check_weights_type("source", source)
        return self._timed_push(source)

    def _push(self, source: weights.Weights) -> int:
        tensors = weights.encode_weights(source, allow_empty=self.rank != 0)
        if self.rank == 0:
            return self._push_lock.run(self._publish, tensors)
        return self._push_lock.run(self._follow_publisher)

    def _publish(self, tensors: Mapping[str, torch.Tensor]) -> int:
        version = self._weight_buffers.get_version() + 1
        try:
            weights.publish_weights(self._weight_buffers, version, tensors)
            self._link.wake_owner()  # which forwards it to other nodes
            return self._record_push(version)
        except BaseException:
            if self._weight_buffers.get_version() == version:
                retry_action(self._record_push, version)
            raise

    def _follow_publisher(self) -> int:
        if self._is_synchronous:
            return run_to_completion(self._record_push, self._pushed_version + 1)
        return run_to_completion(self._record_push, self._weight_buffers.get_published_version())

    def _record_push(self, version: int) -> int:
        self._pushed_version = version
        self._use_version(version)
        return version

    def pull_weights(
        self, target: weights.Weights, *, min_version: int = 0, timeout: float | None = None
    ) -> int:
        """Load the newest version and return its number, which is 0 before the first push."""
        self._check_process()
        weights.check_weights_type("target", target)
        min_version = whole_number("min_version", min_version, least=0)
        check_timeout(timeout)
        return self._timed_pull(target, min_version, timeout)

    def _pull(self, target: weights.Weights, min_version: int, timeout: float | None) -> int:
        self._link.end_if_expired()
        if self._weight_buffers.get_version() < min_version:
            self._await_version(min_version, timeout)
        if self._weight_buffers.get_version() == 0:
            return 0
        return self._pull_lock.run(weights.WeightPull(self._weight_buffers, target, self._use_version).run)

    def _await_version(self, min_version: int, timeout: float | None) -> None:
        """A stop ends the wait, except briefly for a version that has been pushed and is in transit."""
        buffers = self._weight_buffers
        wait = Wait(
            timeout, lambda: f"version {min_version} of the weights; the newest is {buffers.get_version()}"
        )

        def has_arrived() -> bool:
            return buffers.get_version() >= min_version

        self._link.wait("weights", has_arrived, wait, bell=buffers.commit_bell, unless_stopping=True)
        if buffers.get_published_version() >= min_version:
            deadline = time.monotonic() + LAST_VERSION_SECONDS
            self._link.wait(
                "weights",
                lambda: has_arrived() or self.interrupted or time.monotonic() > deadline,
                wait,
                bell=buffers.commit_bell,
            )

    def checkpoint(self, state: Any = None) -> None:
        """Saves this state, the weights and every table. All learners call it, and wait for the disk."""
        self._check_process()
        if self._checkpoint_slot is None:
            raise TypeError(f"only learners save checkpoints, and this is {self._link.name}")
        if self._keyed:
            raise ValueError(f"a checkpoint cannot hold the keyed table '{min(self._keyed)}'")
        self._checkpoint_lock.run(self._timed_checkpoint, self._checkpoint_slot, state)

    def _await_checkpoint(self, slot: CheckpointSlot, state: Any) -> None:
        tensors = encode_state(state, "state")
        for table in self._read:
            table.tell_taken()
        slot.submit_state(tensors)
        wait = Wait(None, lambda: "a checkpoint, which all learners must ask for")
        self._link.wait("save", lambda: not slot.is_pending(), wait)
        if message := slot.get_error_message():
            raise OSError(message)

    @property
    def restored(self) -> Any:
        """After a restart, the state that this learner saved, on the CPU. Actors get the first learner's."""
        self._check_process()
        return self._restored_state

    @cached_property
    def _restored_state(self) -> Any:
        if self._restored_buffer is None:
            return None
        with torch.inference_mode(False):  # Clones can be resized, and are freed one by one.
            views = view_tensors(self._restored_buffer.read()[1])
            return decode_state({name: view.clone() for name, view in views.items()})

    @property
    def interrupted(self) -> bool:
        """Whether a signal has asked the job to stop, which is the time for a checkpoint."""
        self._check_process()
        return bool(self._link.channel.notices.get() & Notice.SIGNALLED.value)

    def log(self, /, **scalars: Any) -> None:
        """Adds numbers to the progress line and to metrics.jsonl in the output folder."""
        self._check_process()
        numbers = {}
        for name, value in scalars.items():
            try:
                numbers[name] = float(value.item() if hasattr(value, "item") else value)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"log takes single numbers, and {name} is {value!r:.60}") from None
        entry = encode_scalars(self._link.name, numbers)
        if len(entry) > MAX_MESSAGE:
            raise ValueError(f"{len(numbers):,} scalars are too many for one call of log")
        self._link.send(LOG, entry)

    def _use_version(self, version: int) -> None:
        for table in self._tables.values():
            table.use_version(version)
