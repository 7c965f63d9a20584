"""Sizes and spaces the bursts of a weight transfer, so that it shares a link of any speed with the tables."""

TARGET_BURST_SECONDS = 0.01  # A round's message waits behind at most one burst.
MIN_BURST_BYTES = 8 << 10
INITIAL_BURST_BYTES = 64 << 10
MAX_BURST_BYTES = 64 << 20
HANDSHAKES_PER_BURST = 3  # the round trips that MPI's rendezvous protocol and the acknowledgment may need
TABLE_IDLE_SECONDS = 0.05  # without traffic, after which a transfer may use the whole link


class BurstPacer:
    """A burst's duration is link time plus polling latency, and only the first should shrink the next burst.

    The handshake before each burst crosses a link that carries no weights, so it measures the second.
    """

    def __init__(self) -> None:
        self.burst_bytes = INITIAL_BURST_BYTES
        self._handshake_seconds = 0.0  # a moving average
        self._start_time = 0.0
        self._resume_time = 0.0

    def may_send(self, now: float, last_table_traffic: float) -> bool:
        """While tables are in use, the link rests after each burst for as long as that occupied it."""
        return now >= self._resume_time or last_table_traffic < self._start_time - TABLE_IDLE_SECONDS

    def record_burst(
        self, *, byte_count: int, handshake_seconds: float, start_time: float, end_time: float
    ) -> None:
        self._handshake_seconds += (max(handshake_seconds, 0) - self._handshake_seconds) / 4
        seconds = max(end_time - start_time, 1e-6)
        self._start_time = start_time
        self._resume_time = end_time + max(seconds - self._handshake_seconds, 0)

        allowed_seconds = TARGET_BURST_SECONDS + HANDSHAKES_PER_BURST * self._handshake_seconds
        fitting_bytes = int(byte_count * allowed_seconds / seconds)
        if seconds <= allowed_seconds:  # A version's short last burst is no reason to shrink.
            burst_bytes = max(min(fitting_bytes, 2 * byte_count), self.burst_bytes)
        else:  # One stall of a process must not undo all the growth.
            burst_bytes = max(fitting_bytes, self.burst_bytes // 4)
        self.burst_bytes = min(max(burst_bytes, MIN_BURST_BYTES), MAX_BURST_BYTES)
