"""All the memory that one client shares with its owner. Both lay it out alike from the same shapes."""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag
from itertools import chain, islice

import numpy as np

from conduit_hpc.memory.shared import SharedFile, Word, words
from conduit_hpc.table.delivered import Delivered
from conduit_hpc.transport.bell import Bell
from conduit_hpc.transport.inbox import Inbox, InboxSpec
from conduit_hpc.transport.landing import Landing
from conduit_hpc.transport.mailbox import Mailbox
from conduit_hpc.transport.payload import PayloadBuffer


class Notice(IntFlag):
    """What an owner tells a client about the job."""

    STOPPING = 1
    EXPIRED = 2  # The learners returned long ago.
    DEADLOCK = 4
    SIGNALLED = 8


@dataclass(frozen=True)
class LaneShape:
    inbox: InboxSpec
    delivered: Delivered
    batch_size: int
    slots: int  # 0 for an actor
    on_device: bool


class Lane:
    """A client's connection to one table."""

    _WORDS = 11

    def __init__(self, shape: LaneShape, regions: Sequence) -> None:
        counters = words(regions[0], self._WORDS)
        # A flush is asked for by number, and covers the client's first `flush_rows` rows. Its answer
        # comes with the number of batches that were drawn too early.
        self.flush_rows, self.flush_asked, self.flush_done, self.stale = counters[:4]
        # These are over all shards. While it `drains`, a stopping job still takes the writers' rows.
        self.size, self.inserted, self.dropped, self.drains = counters[4:8]
        # For a row request, the client stores its payload, `request_rows` and `request_count`, in that order.
        # The owner serves it after that many rows, and stores the response, `stale` and `response_count`.
        self.request_rows, self.request_count, self.response_count = counters[8:]
        # The client's calls of each kind on this table: their count, and their sum in nanoseconds.
        self.write_totals = regions[0][self._WORDS * Word.SIZE :].view(np.int64)[:2]
        self.sample_totals = regions[1].view(np.int64)[-2:]  # on the page of the counters that a sample reads
        self.inbox = Inbox(shape.inbox, regions[5:])
        self.landing = (
            Landing(shape.delivered, shape.batch_size, shape.slots, regions[1:5]) if shape.slots else None
        )

    @staticmethod
    def sizes(shape: LaneShape) -> list[int]:
        return [
            (Lane._WORDS + 1) * Word.SIZE,
            *Landing.sizes(shape.delivered, shape.batch_size, shape.slots, shape.on_device),
            *Inbox.sizes(shape.inbox),
        ]


class Channel:
    def __init__(self, shapes: Sequence[LaneShape], path: str | None = None) -> None:
        """The owner creates the channel, and the client opens it by its `path`."""
        self._file = SharedFile(path)
        self.path = self._file.path
        groups = self.sizes(shapes)
        all_regions = self._file.carve(list(chain(*groups)))
        self._mapping = all_regions[0].base  # which every region keeps alive
        self.payload = PayloadBuffer(self._file.file, sum(map(len, all_regions)))
        regions = iter(all_regions)
        status, mailbox, *lanes = (list(islice(regions, len(group))) for group in groups)
        # `stuck` is the time, in monotonic nanoseconds, at which the client last found a long wait unended.
        self.returned, self.wants_stop, self.stuck, self.notices, self.visits = words(status[0], 5)
        self.bell = Bell(status[0], 5)  # the client's
        self.mailbox = Mailbox(mailbox)
        self.lanes = [Lane(shape, lane) for shape, lane in zip(shapes, lanes, strict=True)]

    def claim(self) -> bool:
        """Take the client slot if it is free, until this process drops the channel's mapping or exits.

        A mapping keeps its file's lock in forked children too, so the lock has a file description of its own.
        """
        lock_file = SharedFile(self.path)
        if not lock_file.claim():
            lock_file.file.close()
            return False
        _lock_files.add(lock_file)
        weakref.finalize(self._mapping, lambda: lock_file.file.close())
        return True

    def forget_the_gone(self) -> None:
        """For the owner: a learner that has died in a wait must not be served."""
        landings = [lane.landing for lane in self.lanes if lane.landing and lane.landing.waiting.get()]
        if landings and self._file.claim():
            for landing in landings:
                landing.stop_waiting()
            self._file.release()

    @staticmethod
    def sizes(shapes: Sequence[LaneShape]) -> list[Sequence[int]]:
        return [[(5 + Bell.WORDS) * Word.SIZE], Mailbox.SIZES, *map(Lane.sizes, shapes)]


_lock_files: weakref.WeakSet[SharedFile] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    """A child that outlives its parent must not keep the parent's client slot."""
    for lock_file in _lock_files:
        lock_file.file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)
