"""Broadcasts weights from the first learner's node to the others, without blocking any owner.

Each node's first owner takes part, on a private communicator. The nodes form a binary tree, and a node
forwards bytes as soon as it has received them. A version crosses each edge in bursts:

1. The parent sends a header: the version, its size, and the range of the burst.
2. The child posts a receive for each bucket, directly into a shared buffer, and replies READY.
3. The parent sends the buckets, and the child replies DONE. After the last burst it commits the version.

Between two bursts no request is pending, so a header with version 0 can end the broadcast at any time.
The root sends the newest version whenever it has finished the previous one, and so may skip versions.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from conduit_hpc.memory import host
from conduit_hpc.observe.meter import Note, clock
from conduit_hpc.plane.pacing import BurstPacer
from conduit_hpc.transport import backoff
from conduit_hpc.transport.weight_buffers import WeightBuffers

BUCKET_BYTES = 4 << 20
POLL_SECONDS = 0.0002  # Some MPI libraries move bytes only while both ends poll.
_HEADER_TAG, _READY_TAG, _BUCKET_TAG, _DONE_TAG = range(4)
_SHUTDOWN_HEADER = (0, 0, 0, 0)

Task = Generator[None, None, None]  # yields whenever it would have to wait


@dataclass
class _Transfer:
    version: int
    content: NDArray[np.uint8]
    available_bytes: int  # that have reached this node


def _split_buckets(content: NDArray[np.uint8]) -> Iterator[NDArray[np.uint8]]:
    return (content[start : start + BUCKET_BYTES] for start in range(0, len(content), BUCKET_BYTES))


def _await_requests(requests: Sequence[MPI.Request]) -> Task:
    while not MPI.Request.Testall(requests):
        yield


class WeightBroadcaster:
    def __init__(self, buffers: WeightBuffers, comm: MPI.Intracomm, root: int, record_span: Note) -> None:
        """`comm` has one owner of each node. Every node starts with the same version in its `buffers`."""
        self._buffers = buffers
        self._comm = comm
        self._record_span = record_span
        position = (comm.rank - root) % comm.size
        child_positions = range(2 * position + 1, min(2 * position + 3, comm.size))
        self._children = [(child + root) % comm.size for child in child_positions]
        self._pacer = BurstPacer()
        self._outgoing: _Transfer | None = None
        self._is_acquiring = False  # whether a version is being staged or received
        self._is_burst_in_flight = False
        self._is_closing = False
        self._last_table_traffic = 0.0
        self._staging_buffer = host.empty(0)
        if position == 0:
            self._tasks = [self._stage_versions(buffers.get_version())]
        else:
            self._tasks = [self._receive_versions(parent=((position - 1) // 2 + root) % comm.size)]
        if self._children:
            self._tasks.append(self._send_versions())

    @property
    def is_active(self) -> bool:
        return self._is_acquiring or self._outgoing is not None

    def record_table_traffic(self) -> None:
        """Call this after a round that moved rows, so that the next rounds get a share of the link."""
        self._last_table_traffic = time.monotonic()

    def poll(self) -> None:
        """Advance the transfers as far as is possible without waiting."""
        start = clock()
        for task in self._tasks:
            next(task, None)
        if self.is_active:
            self._record_span(start, clock())

    def poll_for(self, seconds: float, sleep: Callable[[float], object] = time.sleep) -> None:
        """Like `sleep(seconds)`, but a transfer continues meanwhile."""
        self.poll()
        if not self.is_active:
            sleep(seconds)
            return
        deadline = time.monotonic() + min(seconds, backoff.USUAL_PAUSE)
        while self.is_active and (remaining_seconds := deadline - time.monotonic()) > 0:
            time.sleep(min(remaining_seconds, POLL_SECONDS))
            self.poll()

    def close(self, check_processes: Callable[[], None]) -> None:
        """Collective. Complete the bursts in flight, and abandon the rest of their version."""
        self._is_closing = True

        def has_finished() -> bool:
            self._tasks = [task for task in self._tasks if next(task, StopIteration) is None]
            return not self._tasks

        backoff.until(has_finished, check_processes)
        self._comm.Free()

    def _stage_versions(self, sent_version: int) -> Task:
        """The root sends from a private copy, since pushes may reuse a shared buffer during a transfer."""
        with ThreadPoolExecutor(1) as executor:
            while not self._is_closing:
                if self._outgoing is None and self._buffers.get_version() > sent_version:
                    self._is_acquiring = True
                    staging = executor.submit(self._buffers.copy_newest, self._allocate_staging_buffer)
                    while not staging.done():
                        yield
                    sent_version, content = staging.result()
                    self._outgoing = _Transfer(sent_version, content, available_bytes=len(content))
                    self._is_acquiring = False
                yield

    def _allocate_staging_buffer(self, size: int) -> NDArray[np.uint8]:
        if len(self._staging_buffer) < size:
            self._staging_buffer = host.empty(size)
        return self._staging_buffer[:size]

    def _receive_versions(self, parent: int) -> Task:
        header = np.empty(len(_SHUTDOWN_HEADER), np.int64)
        while True:
            yield from _await_requests([self._comm.Irecv(header, parent, _HEADER_TAG)])
            version, size, start, stop = header.tolist()
            if version == 0:
                return
            self._is_acquiring = True
            # A new version could overwrite the one being forwarded. A burst in flight would delay READY,
            # which the parent would take for polling latency.
            arrival_time = time.monotonic()
            while self._is_burst_in_flight or (start == 0 and self._outgoing is not None):
                yield
            held_seconds = np.array([time.monotonic() - arrival_time])
            if start == 0:
                transfer = _Transfer(version, self._buffers.begin_write(size), available_bytes=0)
                if self._children:
                    self._outgoing = transfer
            buckets = _split_buckets(transfer.content[start:stop])
            requests = [self._comm.Irecv(bucket, parent, _BUCKET_TAG) for bucket in buckets]
            yield from _await_requests([*requests, self._comm.Isend(held_seconds, parent, _READY_TAG)])
            transfer.available_bytes = stop
            if stop == size:
                self._buffers.commit_write(version)
                self._is_acquiring = False
            yield from _await_requests([self._comm.Isend([None, MPI.BYTE], parent, _DONE_TAG)])

    def _send_versions(self) -> Task:
        sent_bytes = 0
        while not self._is_closing:
            transfer = self._outgoing
            if (
                transfer is None
                or transfer.available_bytes == sent_bytes
                or not self._pacer.may_send(time.monotonic(), self._last_table_traffic)
            ):
                yield
                continue
            stop = min(sent_bytes + self._pacer.burst_bytes, transfer.available_bytes)
            yield from self._send_burst(transfer, sent_bytes, stop)
            sent_bytes = stop
            if sent_bytes == len(transfer.content):
                self._outgoing = None
                sent_bytes = 0
        children = self._children
        self._children = []  # The parent may yet start a version, which must not be forwarded.
        self._outgoing = None
        yield from _await_requests(self._send_header(children, _SHUTDOWN_HEADER))

    def _send_header(self, children: Sequence[int], header: Sequence[int]) -> list[MPI.Request]:
        return [self._comm.Isend(np.array(header, np.int64), child, _HEADER_TAG) for child in children]

    def _send_burst(self, transfer: _Transfer, start: int, stop: int) -> Task:
        comm = self._comm
        held_seconds = {child: np.empty(1) for child in self._children}
        header_time = time.monotonic()
        requests = [comm.Irecv(reply, child, _READY_TAG) for child, reply in held_seconds.items()]
        requests += self._send_header(self._children, (transfer.version, len(transfer.content), start, stop))
        yield from _await_requests(requests)

        self._is_burst_in_flight = True
        start_time = time.monotonic()
        requests = [comm.Irecv([None, MPI.BYTE], child, _DONE_TAG) for child in self._children]
        for bucket in _split_buckets(transfer.content[start:stop]):
            requests += [comm.Isend(bucket, child, _BUCKET_TAG) for child in self._children]
        yield from _await_requests(requests)
        self._is_burst_in_flight = False
        self._pacer.record_burst(
            byte_count=stop - start,
            handshake_seconds=start_time - header_time - max(reply.item() for reply in held_seconds.values()),
            start_time=start_time,
            end_time=time.monotonic(),
        )
        yield  # A header from the parent may be waiting for this burst to end.
