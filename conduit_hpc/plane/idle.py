"""Recognizes a learner that polls `running` during a stop but has finished sampling."""

IDLE_SECONDS = 1.0
SYNCHRONOUS_IDLE_SECONDS = 10.0
SYNCHRONOUS_IDLE_READS = 8


class IdleDetector:
    """Such a learner would never reach the last batch, at which `running` turns false.

    A synchronous learner that leaves early strands the others. So it is idle only after far more reads and
    far more time without a batch than any of its steps has taken.
    """

    def __init__(self, *, is_synchronous: bool) -> None:
        self._is_synchronous = is_synchronous
        self._batch_count = 0
        self._read_count = 0  # since the last batch
        self._first_read_time = 0.0
        self._last_read_time = 0.0
        self._max_read_count = 0
        self._max_step_seconds = 0.0
        self._stop_time: float | None = None

    def record_read(self, batch_count: int, now: float) -> None:
        if batch_count != self._batch_count or self._read_count == 0:
            if self._batch_count > 0:  # The wait for the first batch is not a step.
                step_seconds = self._last_read_time - self._first_read_time
                self._max_read_count = max(self._max_read_count, self._read_count)
                self._max_step_seconds = max(self._max_step_seconds, step_seconds)
            self._batch_count = batch_count
            self._read_count = 0
            self._first_read_time = now
        self._read_count += 1
        self._last_read_time = now

    def is_idle(self) -> bool:
        """Call it after `record_read`, and only during a stop."""
        if self._stop_time is None:
            self._stop_time = self._last_read_time
        idle_seconds = self._last_read_time - max(self._first_read_time, self._stop_time)
        if not self._is_synchronous:
            return idle_seconds >= IDLE_SECONDS
        return (
            idle_seconds >= SYNCHRONOUS_IDLE_SECONDS + 2 * self._max_step_seconds
            and self._read_count >= SYNCHRONOUS_IDLE_READS + 2 * self._max_read_count
        )
