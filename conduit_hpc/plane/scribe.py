"""The record of a run. Each owner reads its clients' meters, and the first passes all lines to its RunLog.

Lines travel on a private communicator, outside the owners' rounds. An owner has at most one message in
flight, and sends it in synchronous mode, so that no MPI queue grows and a completed send has been matched.
"""

import json
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from mpi4py import MPI

from conduit_hpc.observe import explain
from conduit_hpc.observe.background import MAX_QUEUED_SIZE
from conduit_hpc.observe.meter import CALLS, WAITS, WORK, Meter
from conduit_hpc.observe.run_log import RunLog
from conduit_hpc.observe.trace import Track, encode_trace
from conduit_hpc.plane.origin import INTERRUPTED
from conduit_hpc.plane.post import Post
from conduit_hpc.plane.served_table import ServedTable
from conduit_hpc.planning.plan import Seat
from conduit_hpc.transport import backoff

POLL_INTERVAL_SECONDS = 0.02
# The interval between counters grows with the run and the job, so that their file stays small.
MIN_COUNTER_INTERVAL_SECONDS = 1.0
RANKS_PER_SECOND = 200
_LINES_TAG, _TRACE_TAG = range(2)


class Scribe:
    def __init__(self, post: Post, tables: Sequence[ServedTable]) -> None:
        """Collective among owners."""
        self._post, self._tables = post, tables
        self._comm = post.comm.Dup()
        self._unsent_lines = bytearray()
        self._send_request = MPI.REQUEST_NULL
        self._receives: deque[tuple[MPI.Request, bytearray]] = deque()
        self._start_time = self._poll_time = self._counter_time = time.monotonic()
        self._began = time.time_ns()
        self._log: RunLog | None = None
        if post.seat.index == 0:
            origin = post.origin
            run = {"run": origin.run, "restart": origin.restart, "first_began": origin.began}
            run |= {"began": self._began / 1e9, "summary": post.plan.summary(), **explain.as_data(post.plan)}
            self._log = RunLog(post.output, run, tensorboard=post.job.tensorboard)

    def submit_line(self, line: bytes | bytearray) -> None:
        """Pass one line of metrics or counters to the first owner, without waiting for it."""
        if self._log:
            self._log.submit_line(bytes(line))
        elif len(self._unsent_lines) < MAX_QUEUED_SIZE:
            self._unsent_lines += line + b"\n"

    def poll(self) -> None:
        """Submit the counters that are due, and exchange lines. Call it after each round."""
        if (now := time.monotonic()) - self._poll_time < POLL_INTERVAL_SECONDS:
            return
        self._poll_time = now
        interval = max(len(self._post.plan.seats) / RANKS_PER_SECOND, (now - self._start_time) / 30)
        if now - self._counter_time >= max(interval, MIN_COUNTER_INTERVAL_SECONDS):
            self._counter_time = now
            self._submit_counters()
        self._exchange_lines()

    def close(self, *, is_resumable: bool = False) -> None:
        """Collective among owners. `is_resumable` says that a signal stopped a job that has a checkpoint."""
        self._submit_counters()
        backoff.until(self._exchange_lines)
        barrier = self._comm.Ibarrier()
        backoff.until(lambda: self._exchange_lines() and barrier.Test())
        traffic = self._comm.gather(
            [{"rows": table.shard.inserted, "rma_bytes": table.rma_bytes} for table in self._tables]
        )
        if self._log and traffic:
            if is_resumable:
                self._log.create_marker(INTERRUPTED)
            self._write_final_files(self._log, traffic)
            self._log.close()
        elif self._post.job.trace:
            backoff.until(lambda: self._comm.Iprobe(0, _TRACE_TAG))
            self._comm.recv(source=0, tag=_TRACE_TAG)
            self._comm.send(self._build_tracks(), 0, _TRACE_TAG)

    def _exchange_lines(self) -> bool:
        """Make progress without blocking, and return whether this owner has nothing in flight."""
        if self._log:
            self._log.row_count = sum(table.rows for table in self._tables)
            self._log.batch_count = sum(table.batches for table in self._tables)
            return self._comm.size == 1 or self._receive_lines()
        if not self._send_request.Test():
            return False
        if not self._unsent_lines:
            return True
        self._send_request = self._comm.Issend(bytes(self._unsent_lines), 0, _LINES_TAG)
        self._unsent_lines.clear()
        return False

    def _receive_lines(self) -> bool:
        status = MPI.Status()
        while message := self._comm.Improbe(tag=_LINES_TAG, status=status):
            content = bytearray(status.Get_count())
            self._receives.append((message.Irecv(content), content))
        while self._receives and self._receives[0][0].Test():
            for line in self._receives.popleft()[1].splitlines():
                self.submit_line(line)
        return not self._receives

    def _write_final_files(self, log: RunLog, traffic_by_owner: list[Any]) -> None:
        post = self._post
        traffic_by_table = dict(zip(post.job.tables, zip(*traffic_by_owner, strict=True), strict=True))
        log.write_file("traffic.json", [json.dumps(traffic_by_table, indent=1)])
        if post.job.trace:
            hosts, tracks = [node.name for node in post.plan.nodes], self._collect_tracks()
            log.write_file("trace.json", encode_trace(hosts, tracks, self._began))
            for _ in tracks:  # After a failed write, the remaining owners still wait to send theirs.
                pass

    def _build_tracks(self) -> list[Track]:
        post = self._post
        meters = {post.seat: post.meter, **post.meters}
        return [(seat.node, seat.name, meter.spans()) for seat, meter in meters.items()]

    def _collect_tracks(self) -> Iterator[Track]:
        """Request one owner's at a time, so that the first needs no memory for all."""
        yield from self._build_tracks()
        for owner in range(1, self._comm.size):
            self._comm.send(None, owner, _TRACE_TAG)
            yield from self._comm.recv(source=owner, tag=_TRACE_TAG)

    def _submit_counters(self) -> None:
        post = self._post
        tables = {name: table.summary() for name, table in zip(post.job.tables, self._tables, strict=True)}
        parts = {post.seat: (post.meter, {"work": post.meter.summary(WORK), "tables": tables})}
        for seat, meter in post.meters.items():
            blocked = self._compute_blocked_seconds(seat, meter)
            parts[seat] = meter, {"calls": meter.summary(CALLS), "blocked": blocked}
        for seat, (meter, counters) in parts.items():
            entry = {"time": round(time.time(), 3), "source": seat.name, "seconds": meter.elapsed, **counters}
            self.submit_line(json.dumps(entry).encode())

    def _compute_blocked_seconds(self, seat: Seat, meter: Meter) -> dict[str, Any]:
        """A learner knows only that it waits for a batch, and its owner knows why."""
        blocked = {reason: meter.seconds(f"wait for {reason}") for reason in WAITS}
        remaining_seconds = blocked.pop("batch")
        if seat.role == "learner":
            for reason in ("rows", "learners"):
                stall_seconds = sum(table.runways[seat.index].starved[reason] for table in self._tables)
                blocked[reason] = min(stall_seconds, remaining_seconds)
                remaining_seconds -= blocked[reason]
            blocked["delivery"] = remaining_seconds
        return blocked
