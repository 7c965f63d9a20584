"""Waits that have a deadline and, when they grow long, say what they are for."""

import logging
import math
import time
from collections.abc import Callable

from conduit_hpc.table.checks import real_number

logger = logging.getLogger("conduit_hpc")

FIRST_REPORT_SECONDS = 10.0


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and timeout != math.inf:
        real_number("timeout", timeout)


class Wait:
    def __init__(self, timeout: float | None, reason: Callable[[], str]) -> None:
        self._timeout = math.inf if timeout is None else timeout
        self.reason = reason
        self._start = time.monotonic()
        self._next_report = FIRST_REPORT_SECONDS
        self.elapsed = 0.0

    @property
    def endless(self) -> bool:
        return self._timeout == math.inf

    def so_far(self) -> float:
        return time.monotonic() - self._start

    def get_remaining_timeout(self) -> float:
        """The timeout for a further wait of the same call."""
        return max(self._timeout - self.so_far(), 0)

    def remaining(self) -> float:
        """The seconds left. Raises TimeoutError if there are none."""
        self.elapsed = self.so_far()
        if self.elapsed >= self._timeout:
            raise TimeoutError(f"waited {self._timeout:g} s for {self.reason()}")
        if self.elapsed >= self._next_report:
            logger.warning("conduit: %.0f s so far waiting for %s", self.elapsed, self.reason())
            self._next_report *= 2
        return self._timeout - self.elapsed
