"""A client's end of its channel: how it waits, and how it sends mail."""

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from conduit_hpc.fork import ForkGuard
from conduit_hpc.locks import InterruptSafeLock, run_with_cleanup
from conduit_hpc.observe.meter import WAITS, Meter, clock
from conduit_hpc.plane.watch import Watch
from conduit_hpc.table.waiting import Wait
from conduit_hpc.transport import backoff
from conduit_hpc.transport.bell import Bell
from conduit_hpc.transport.channel import Channel, Notice

logger = logging.getLogger("conduit_hpc")

STUCK_SECONDS = 2.0
STUCK_SECONDS_WITH_THREADS = 60.0  # Another thread may yet write what this one waits for.


class Expired(BaseException):
    """Ends an actor that goes on calling us long after the learners have returned."""


def _run_unlocked(lock: InterruptSafeLock | None, action: Callable[[], object]) -> None:
    """Release `lock` for the duration of `action`. It is held again afterwards, even after an exception."""
    if lock is None:
        action()
        return

    def release_and_run() -> None:
        lock.release()
        action()

    run_with_cleanup(release_and_run, lambda: lock.is_owned() or lock.acquire())


class Link:
    def __init__(self, name: str, channel: Channel, meter: Meter, owners_bell: Bell, watch: Watch) -> None:
        self.name, self.channel, self.meter, self._watch = name, channel, meter, watch
        self.fork_guard = ForkGuard()
        self.wake_owner = owners_bell.ring
        self._waited = {reason: meter.note(f"wait for {reason}") for reason in WAITS}
        self._spin_seconds = backoff.SPIN_SECONDS
        self._mail_lock = InterruptSafeLock()
        self.request_lock = InterruptSafeLock()  # guards the channel's buffer for row requests

    def is_stopping(self) -> bool:
        return bool(self.channel.notices.get() & Notice.STOPPING.value)

    def end_if_expired(self) -> int:
        """Otherwise, it returns the notices."""
        if (notices := self.channel.notices.get()) & Notice.EXPIRED.value:
            raise Expired
        return notices

    def wait(
        self,
        reason: str,
        ready: Callable[[], object],
        wait: Wait,
        lock: InterruptSafeLock | None = None,
        *,
        bell: Bell | None = None,
        unless_stopping: bool = False,
    ) -> None:
        """Lets go of `lock` while it rests. Without a `bell`, it waits for its owner."""
        if ready():
            return
        start = clock()
        self.wake_owner()
        try:
            while not ready():
                notices = self.end_if_expired()
                if unless_stopping and notices & Notice.STOPPING.value:
                    return
                remaining = wait.remaining()
                self._look_for_trouble(wait, notices)
                if wait.elapsed < self._spin_seconds:
                    _run_unlocked(lock, os.sched_yield)
                    continue
                sleep = (bell or self.channel.bell).listen()
                if not ready():
                    _run_unlocked(lock, partial(sleep, min(remaining, backoff.LONGEST_PAUSE)))
            # Spinning pays only where waits are short.
            self._spin_seconds = backoff.SPIN_SECONDS * (wait.so_far() < 2 * backoff.SPIN_SECONDS)
        finally:
            self._waited[reason](start, clock())

    def _look_for_trouble(self, wait: Wait, notices: int) -> None:
        if wait.endless and wait.elapsed > STUCK_SECONDS:
            if notices & Notice.DEADLOCK.value:
                self._give_up(wait)
            if wait.elapsed > STUCK_SECONDS_WITH_THREADS or threading.active_count() == 1:
                self.channel.stuck.set(time.monotonic_ns())
        self._watch.check()

    def send(self, topic: int, message: bytes) -> None:
        self._mail_lock.run(self._send_locked, topic, message)

    def _send_locked(self, topic: int, message: bytes) -> None:
        mailbox = self.channel.mailbox
        if not mailbox.has_room():
            self.wait(
                "owner", mailbox.has_room, Wait(None, lambda: f"the owner of {self.name} to read its mail")
            )
        mailbox.send(topic, message)

    def _give_up(self, wait: Wait) -> None:
        logger.error("conduit: %s waits for %s", self.name, wait.reason())
        for _ in range(10):  # The first failure ends the job, so let the others give their reasons too.
            self.channel.stuck.set(time.monotonic_ns())
            time.sleep(0.05)
        raise RuntimeError(
            f"deadlock: every client has returned or is waiting. This one waits for {wait.reason()}"
        )
