"""Moves blocks between owners: the source fills a cell of its window and says so, and the taker Gets it.

Where two-sided messages are faster or RMA fails, the source sends what the taker would have fetched.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from conduit_hpc.memory import HOST, Memory
from conduit_hpc.memory.base import Int64s
from conduit_hpc.transport import backoff
from conduit_hpc.transport.window import Window, parts_of

_READY, _FETCHED, _BLOCK = range(3)

Blocks = Sequence[tuple[int, int]]  # (offset in the cell, size), in the order in which the taker gets them


class Send(NamedTuple):
    taker: int
    fill: Callable[
        [int], tuple[Int64s, Blocks]
    ]  # fills the cell at this offset; returns a note for the taker too


class Receive(NamedTuple):
    source: int
    # Completes its Gets from the cell at this offset, given the note. True if another cell follows.
    fetch: Callable[[int, Int64s], bool | None]


class Exchange:
    """Making and freeing one are collective. A lone owner's has no cells, and only takes its steps."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        memory: Memory,
        cells: int,
        cell_size: int,
        is_two_sided: Callable[[int, int], bool],
        has_rma: bool = True,
    ) -> None:
        """`is_two_sided(source, taker)`. Without `has_rma`, it must be so for all, and no window is made."""
        self._comm, self.rank, self.memory, self.cell_size = comm.Dup(), comm.rank, memory, cell_size
        self.is_two_sided, self.bytes_fetched = is_two_sided, 0
        self.link_seconds = 0.0  # spent waiting for bytes to cross, or for other owners to offer them
        self._free_cells = [cell * cell_size for cell in reversed(range(cells))]
        self._window: Window | None = None
        if cells:
            size = cells * cell_size
            if has_rma:
                self._window = (
                    Window.over(comm, memory.allocate(size))
                    if memory.on_device
                    else Window.allocate(comm, size)
                )
            self.cells = self._window.block if self._window else memory.allocate(size)
            self.arrivals = HOST.allocate(cell_size)  # for blocks that a Get cannot put in their final place
        self._status = MPI.Status()
        self._receiving: list[MPI.Request] = []

    def run(self, sends: Iterable[Send], steps: Iterable[Receive | Callable[[], None]]) -> None:
        """Makes the sends, and takes the steps, each in order, until every cell has been fetched.

        All owners list their sends and receives in one global order. The first unfinished transfer can then
        always go on, however few the cells.
        """
        sends, steps = deque(sends), deque(steps)
        lent: dict[int, list[MPI.Request]] = {}
        receipts = []
        last_progress = last_poll = time.monotonic()
        while sends or steps or lent:
            if sends and self._free_cells:
                cell = self._free_cells.pop()
                lent[cell] = self._announce(sends.popleft(), cell)
            elif steps and not isinstance(steps[0], Receive):
                steps[0]()
                steps.popleft()
            elif (
                steps
                and isinstance(step := steps[0], Receive)
                and (message := self._message(step)) is not None
            ):
                if not step.fetch(int(message[-1]), message[:-1]):
                    steps.popleft()
                self.link_seconds += time.monotonic() - last_poll
                receipts.append(self._comm.Isend([None, MPI.BYTE], step.source, _FETCHED))
            elif fetched := [cell for cell, requests in lent.items() if MPI.Request.Testall(requests)]:
                for cell in fetched:
                    del lent[cell]
                self._free_cells += fetched
            else:
                # Where MPI emulates RMA, a Get moves only while its source polls.
                backoff.pause(0 if lent else time.monotonic() - last_progress)
                self.link_seconds += (now := time.monotonic()) - last_poll
                last_poll = now
                continue
            last_progress = last_poll = time.monotonic()
        MPI.Request.Waitall(receipts)

    def get(self, target: int, source: int, offset: int, size: int) -> None:
        """Starts fetching a block of a cell that `source` has announced."""
        self.bytes_fetched += size
        if self._window and not self.is_two_sided(source, self.rank):
            self._window.get(target, source, offset, size)
        else:
            self._receiving += [self._comm.Irecv(part, source, _BLOCK) for _, part in parts_of(target, size)]

    def flush(self, source: int) -> None:
        """Completes the Gets."""
        if self._window and not self.is_two_sided(source, self.rank):
            self._window.flush(source)
        while not MPI.Request.Testall(self._receiving):
            os.sched_yield()
        self._receiving = []

    def _announce(self, send: Send, cell: int) -> list[MPI.Request]:
        (note, blocks), comm, taker = send.fill(cell), self._comm, send.taker
        if self._window and not self.is_two_sided(self.rank, taker):
            self._window.expose()
            blocks = ()
        requests = [
            comm.Irecv([None, MPI.BYTE], taker, _FETCHED),
            comm.Isend(np.append(note, cell), taker, _READY),
        ]
        for offset, size in blocks:
            requests += [
                comm.Isend(part, taker, _BLOCK)
                for _, part in parts_of(self.cells.address + cell + offset, size)
            ]
        return requests

    def _message(self, receive: Receive) -> Int64s | None:
        if not self._comm.Iprobe(receive.source, _READY, self._status):
            return None
        message = np.empty(self._status.Get_count(MPI.BYTE) // 8, np.int64)
        self._comm.Recv(message, receive.source, _READY)
        return message

    def free(self) -> None:
        if self._window:
            del self.cells
            self._window.free()
        self._comm.Free()
