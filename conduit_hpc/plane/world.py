"""The job's ranks as a whole: how they meet, agree and fail."""

import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import cloudpickle
from mpi4py import MPI

from conduit_hpc.janitor import MPI_FILES
from conduit_hpc.planning.job import JobError
from conduit_hpc.transport import backoff

T = TypeVar("T")


class World:
    def __init__(self) -> None:
        self.comm = MPI.COMM_WORLD.Dup()  # so that the user's messages and ours cannot cross
        self.rank, self.size = self.comm.rank, self.comm.size
        self.node: Any = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.hostname = socket.gethostname()
        self.unlink_mpi_files()

    def share(self, value: T) -> list[T]:
        """Every rank's value."""
        backoff.barrier(self.comm)
        return self.comm.allgather(value)

    def together(self, action: Callable[[], T]) -> T:
        """Runs `action` on every rank. If it raises JobError on any, all raise the first one."""
        fault = None
        try:
            result = action()
        except JobError as error:
            fault = str(error)
        for message in self.share(fault):
            if message is not None:
                raise JobError(message)
        return result

    def on_one(self, rank: int, action: Callable[[], T]) -> T:
        """Runs `action` on one rank, and gives all its result, which may hold a script's functions."""
        result = self.together(lambda: cloudpickle.dumps(action()) if self.rank == rank else b"")
        return cloudpickle.loads(self.comm.bcast(result, rank))

    def unlink_mpi_files(self) -> None:
        """MPI leaves its shared-memory files behind when it is killed. Once mapped, they need no name."""
        if isinstance(self.node, MPI.Intracomm):
            self.node.alltoall([None] * self.node.size)  # Open MPI maps a peer's file on first contact.
            self.node.Barrier()
        for path in MPI_FILES.findall(Path("/proc/self/maps").read_text()):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def abort(self, status: int) -> NoReturn:
        for stream in filter(None, [sys.stdout, sys.stderr]):
            with suppress(OSError, ValueError):  # It may be closed, or on a full disk.
                stream.flush()
        time.sleep(0.2)  # Launchers drop output that is still on its way.
        MPI.COMM_WORLD.Abort(status)
