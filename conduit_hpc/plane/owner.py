"""An owner rank: it holds a shard of every table and serves the clients beside it, round after round."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from conduit_hpc.plane.depot import Depot
from conduit_hpc.plane.post import Post
from conduit_hpc.plane.relay import WeightBroadcaster
from conduit_hpc.plane.saver import Saver
from conduit_hpc.plane.scribe import Scribe
from conduit_hpc.plane.served_table import ServedTable
from conduit_hpc.plane.stock import Stock
from conduit_hpc.plane.watch import Watch, Watchdog
from conduit_hpc.table.waiting import Wait
from conduit_hpc.transport import backoff
from conduit_hpc.transport.bell import Bell
from conduit_hpc.transport.channel import Notice
from conduit_hpc.transport.council import Council
from conduit_hpc.transport.mailbox import KEYED, LOG
from conduit_hpc.transport.weight_buffers import WeightBuffers

DEADLOCK_SECONDS = 1.0  # with every client stuck and nothing moving
HEARTBEAT_NANOSECONDS = 0.25e9  # A stuck client says so more often than this.
GRACE_SECONDS = 10.0  # for actors to notice that the learners have returned


class JobRecord(NamedTuple):
    """The first part of an owner's record in each round. All fields but the last are summed over owners."""

    actors: Any  # that have not returned
    learners: Any  # likewise
    busy: Any  # clients that have not returned and are not blocked in a call
    wants_stop: Any
    had_mail: Any
    asking: Any  # learners that wait for a checkpoint
    unready: Any  # for that checkpoint
    weights_version: Any  # the newest on this owner's node, in a job of several nodes


class Owner:
    def __init__(
        self,
        post: Post,
        stocks: Sequence[Stock],
        watch: Watch,
        bell: Bell,
        weight_buffers: WeightBuffers,
        broadcaster: WeightBroadcaster | None,
    ) -> None:
        """Collective among owners. In a job of several nodes, each node's first has a `broadcaster`."""
        self._weight_buffers = weight_buffers
        self._broadcaster = broadcaster
        self._is_multi_node = len(post.plan.nodes) > 1
        self._last_weight_transfer = 0.0
        self._post, self._watch, self.channels = post, watch, post.channels
        self._quorum = 1 if post.job.learners.independent else len(post.plan.all("learner"))  # to go on
        self.tables = [ServedTable(post, index, stock) for index, stock in enumerate(stocks)]
        self._council = Council(post.comm, watch.check, broadcaster.poll_for if broadcaster else time.sleep)
        self._scribe = Scribe(post, self.tables)
        self._watchdog = Watchdog(post.seat.name, post.job.owners.timeout, watch)
        self._saver = Saver(post, self.tables, self._council, weight_buffers, self._tick)
        self._depot = (
            Depot(post, lambda owner, letter: self._council.post(owner, KEYED, letter))
            if post.job.keyed
            else None
        )
        self._signalled = False
        self._wants_stop = False
        self._running = dict(self.channels)
        self._returned: set[int] = set()  # learners
        self._bell, self._last_move = bell, time.monotonic()
        self._usual_gap = 0.0  # between rounds in which something moves
        self._farewell: Wait | None = None  # for the actors, once the learners have returned

    def serve(self) -> None:
        """Returns when all of the job's clients have."""
        self._post.meter.begin()
        with self._watchdog.guarding(self._is_multi_node):
            while self._round():
                self._scribe.poll()
                self._tick()
            if self._broadcaster:
                self._broadcaster.close(self._watch.check)
        self._scribe.close(is_resumable=self._signalled and self._saver.has_saved)

    def _tick(self) -> None:
        self._watchdog.feed()
        self._watch.check()
        if self._broadcaster:
            self._broadcaster.poll()

    def ask_to_stop(self) -> None:
        self._wants_stop = True

    def free(self) -> None:
        self._post.memory.synchronize()
        for table in self.tables:
            table.free()

    def _round(self) -> bool:
        sleep, began = self._bell.listen(), time.monotonic()
        # Reading runs against the order in which a client acts, so that all it did before a step is seen.
        for seat in [seat for seat, channel in self._running.items() if channel.returned.get()]:
            del self._running[seat]
            if seat.role == "learner":
                self._returned.add(seat.index)
        for channel in self.channels.values() if self._post.has_guests else ():
            channel.forget_the_gone()
        asking = self._saver.asking()
        for table in self.tables:
            table.listen(self._signalled)
        had_mail = self._read_mail() | bool(self._depot and self._depot.listen())
        parts = [
            self._record(had_mail, asking),
            *(table.record(self._council.has_posted, self._returned) for table in self.tables),
        ]
        records, letters = self._council.meet([value for part in parts for value in part])

        start = len(parts[0])
        job = JobRecord(*records[:, :start].sum(0).tolist())
        stopping = job.wants_stop > 0 or job.learners < self._quorum
        moved, was_signalled = job.had_mail > 0, self._signalled
        if job.wants_stop and not was_signalled:
            self._signalled = True
            for table in self.tables:
                table.let_writers_finish(True)
            for channel in self._running.values():  # before any iteration ends
                channel.notices.set(channel.notices.get() | Notice.SIGNALLED.value)
        if self._is_multi_node:
            self._announce_weights(records[:, start - 1].tolist())
        for table, part in zip(self.tables, parts[1:], strict=True):
            moved |= table.play(records[:, start : start + len(part)], stopping, was_signalled, job.actors)
            start += len(part)
        for topic, letter in letters:
            self._act_on(topic, letter)
        for table in self.tables:
            moved |= table.answer_flushes()
        if not job.unready:
            self._saver.save()
            moved = True
        elif 0 < job.learners == job.asking and not self._saver.is_due:
            self._saver.prepare()
            moved = True

        now = time.monotonic()
        if moved:
            gap = min(began - self._last_move, backoff.USUAL_PAUSE)
            self._last_move, self._usual_gap = now, self._usual_gap + (gap - self._usual_gap) / 4
        idle_seconds = 0 if self._saver.is_due else now - max(self._last_move, self._last_weight_transfer)
        self._notify(job, stopping, idle=idle_seconds)
        if self._broadcaster:
            sleep = partial(self._broadcaster.poll_for, sleep=sleep)
            if moved:
                self._broadcaster.record_table_traffic()
        if moved:
            for channel in self._running.values():
                channel.bell.ring()
        # A client that has to wait rings, but only for the owners on its node.
        elif (
            self._council.size == 1
            and (rest := min((table.tuner.rest for table in self.tables), default=0)) > backoff.USUAL_PAUSE
        ):
            sleep(max(rest, min(now - self._last_move, backoff.LONGEST_PAUSE)))
        else:
            backoff.pause(max(now - self._last_move, 2 * self._usual_gap), sleep)
        return not self._signalled if self._post.has_guests else job.actors + job.learners > 0

    def _announce_weights(self, versions: list[float]) -> None:
        """`versions` has each owner's newest. Clients that wait for one in transit are not deadlocked."""
        if min(versions) < max(versions):
            self._weight_buffers.announce_version(int(max(versions)))
            self._last_weight_transfer = time.monotonic()

    def _record(self, had_mail: bool, asking: int) -> JobRecord:
        actors = busy = 0
        recent = time.monotonic_ns() - HEARTBEAT_NANOSECONDS
        for seat, channel in self._running.items():
            actors += seat.role == "actor"
            busy += channel.stuck.get() < recent
        wants_stop = self._wants_stop or any(channel.wants_stop.get() for channel in self.channels.values())
        return JobRecord(
            actors=actors,
            learners=len(self._running) - actors,
            busy=busy,
            wants_stop=wants_stop,
            had_mail=had_mail,
            asking=asking,
            unready=not self._saver.is_ready(awaits_actors=self._signalled and actors > 0),
            weights_version=self._weight_buffers.get_version() if self._is_multi_node else 0,
        )

    def _read_mail(self) -> bool:
        had_mail = False
        for channel in self.channels.values():
            for topic, message in channel.mailbox.receive():
                had_mail = True
                if topic == LOG:
                    self._scribe.submit_line(message)
                else:
                    self._forward(topic, message)
        return had_mail

    def _forward(self, topic: int, message: bytearray) -> None:
        for owner, letter in self._address(topic, message):
            if owner == self._council.rank:
                self._act_on(topic, letter)
            else:
                self._council.post(owner, topic, letter)

    def _address(self, topic: int, message: bytearray) -> list[tuple[int, bytearray]]:
        """Each priority goes to the shard that holds its row."""
        if self._council.size == 1:
            return [(0, message)]
        update = np.frombuffer(message, np.int64).reshape(2, -1)
        return [
            (shard, bytearray(its.tobytes()))
            for shard, its in self.tables[topic].directory.split(update).items()
        ]

    def _act_on(self, topic: int, letter: bytearray) -> None:
        if topic == KEYED and self._depot:
            self._depot.act_on(letter)
        else:
            self.tables[topic].shard.update(np.frombuffer(letter, np.int64).reshape(2, -1))

    def _notify(self, job: JobRecord, stopping: bool, idle: float) -> None:
        """Learners stop as soon as one of them has, and actors once they all have."""
        notices = Notice.SIGNALLED.value * self._signalled
        if not job.busy and idle > DEADLOCK_SECONDS:
            notices |= Notice.DEADLOCK
        if not job.learners and self._running:
            self._farewell = self._farewell or Wait(None, self._describe_stragglers)
            self._farewell.remaining()
            if self._farewell.elapsed > GRACE_SECONDS:
                notices |= Notice.EXPIRED
                for seat in self._running:
                    for lane in self.channels[seat].lanes:
                        lane.inbox.close()
        for seat, channel in self._running.items():
            stops = stopping if seat.role == "learner" else job.wants_stop or not job.learners
            channel.notices.set(int(notices | Notice.STOPPING) if stops else int(notices))

    def _describe_stragglers(self) -> str:
        names = ", ".join(seat.name for seat in self._running)
        return f"{names} to return: the learners have, and plane.running is false"
