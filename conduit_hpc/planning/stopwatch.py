"""Times links on the paths that a job's rows take: the gather, and an exchange between two ranks."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from mpi4py import MPI

from conduit_hpc.memory import Memory
from conduit_hpc.memory.base import Int64s, copy_of
from conduit_hpc.planning.fabric import Rate
from conduit_hpc.transport import backoff
from conduit_hpc.transport.exchange import Blocks, Exchange, Receive, Send

CELL = 4 << 20
LARGEST_GATHER, ROW = 256 << 20, 64 << 10


def _rate(seconds_for: Callable[[int], float], seconds: float, largest: int = 2**31) -> Rate:
    """Sizes grow until one takes long enough that buffers and bursts no longer flatter the link."""
    latency, size = float(np.median([seconds_for(ROW // 1024) for _ in range(7)])), 4 * ROW
    while (taken := seconds_for(size)) < seconds / 2 and size < largest:
        size = min(int(size * min(seconds / taken, 8)) // ROW * ROW, largest)
    taken = min(taken, seconds_for(size))
    return Rate(bandwidth=float(f"{size / taken:.3g}"), latency=float(f"{latency:.2g}"))


def time_gather(mover: Memory, home: Memory, seconds: float) -> Rate:
    """Of shuffled rows from `home` into the mover's memory."""
    source, target = home.allocate(LARGEST_GATHER), mover.allocate(LARGEST_GATHER)
    for block in (source, target):
        if not block.on_device:
            block.owner[:] = 1
    rows = mover.reach(source) + ROW * np.random.default_rng(0).permutation(LARGEST_GATHER // ROW)

    def seconds_for(size: int) -> float:
        count, start = max(size // ROW, 1), time.perf_counter()
        mover.gather(np.array([copy_of(min(size, ROW), 0, ROW, target.address, 0)]), count, rows[:count])
        mover.synchronize()
        return time.perf_counter() - start

    return _rate(seconds_for, seconds, LARGEST_GATHER)


class Transfers:
    """One path between the ranks of a communicator. Every method is collective."""

    def __init__(self, comm: MPI.Intracomm, memory: Memory, two_sided: bool) -> None:
        self._comm, self._memory = comm, memory
        self._exchange = Exchange(comm, memory, 2, CELL, lambda *_: two_sided, has_rma=not two_sided)
        self._target = memory.allocate(CELL)
        pattern = self._pattern(comm.rank)
        for cell in range(2):
            memory.copy(self._exchange.cells.address + cell * CELL, pattern.ctypes.data, CELL)
        memory.synchronize()

    @staticmethod
    def _pattern(rank: int) -> Int64s:
        return np.arange(CELL // 8) * (2 * rank + 1)

    def time(self, pairs: Sequence[tuple[int, int]], seconds: float) -> dict[tuple[int, int], Rate | None]:
        """The rates of (source, taker) pairs that share no rank, or None where the bytes arrived changed."""
        comm, mine = self._comm, {}
        for source, taker in pairs:
            if comm.rank == source:
                while sizes := comm.recv(source=taker):
                    self._exchange.run([Send(taker, partial(self._note, size)) for size in sizes], [])
            elif comm.rank == taker:
                rate = _rate(partial(self._fetch, source), seconds)
                mine[source, taker] = rate if self._is_intact(source) else None
                comm.send([], source)
        backoff.barrier(comm)
        return {pair: rate for rates in comm.allgather(mine) for pair, rate in rates.items()}

    @staticmethod
    def _note(size: int, cell: int) -> tuple[Int64s, Blocks]:
        return np.array([size]), [(0, size)]

    def _fetch(self, source: int, size: int) -> float:
        def fetch(cell: int, note: Int64s) -> None:
            self._exchange.get(self._target.address, source, cell, int(note[0]))
            self._exchange.flush(source)

        sizes, start = [min(size - done, CELL) for done in range(0, size, CELL)], time.perf_counter()
        self._comm.send(sizes, source)
        self._exchange.run([], [Receive(source, fetch)] * len(sizes))
        return time.perf_counter() - start

    def _is_intact(self, source: int) -> bool:
        arrived = np.zeros(ROW // 8, np.int64)
        self._memory.copy(self._target.address, arrived.ctypes.data, ROW)
        self._memory.synchronize()
        self._fetch(source, ROW)
        self._memory.copy(arrived.ctypes.data, self._target.address, ROW)
        self._memory.synchronize()
        return np.array_equal(arrived, self._pattern(source)[: len(arrived)])

    def free(self) -> None:
        self._exchange.free()
