"""How owners meet once a round: everyone's record reaches everyone, and letters reach their addressees."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from mpi4py import MPI

from conduit_hpc.memory.base import Floats
from conduit_hpc.transport import backoff


class Council:
    def __init__(
        self, comm: MPI.Intracomm, watch: Callable[[], None], sleep: Callable[[float], object] = time.sleep
    ) -> None:
        """Collective. During waits it calls `watch`, which raises if a process has died, and `sleep`."""
        self._comm = comm.Dup()  # It receives from any source with any tag, so nobody else may use it.
        self._watch = watch
        self._sleep = sleep
        self.rank, self.size = comm.rank, comm.size
        self._sending: list[MPI.Request] = []
        self._letters: list[tuple[int, bytearray]] = []
        self._status = MPI.Status()

    @property
    def has_posted(self) -> bool:
        return bool(self._sending)

    def post(self, owner: int, topic: int, letter: bytes | bytearray) -> None:
        """The letter arrives by the end of the next meeting. Topics start at -2."""
        self._sending.append(self._comm.Issend([letter, MPI.BYTE], owner, topic + 2))

    def meet(self, record: Sequence[float]) -> tuple[Floats, list[tuple[int, bytearray]]]:
        """Every owner's record, a line each, and the letters to this one.

        An owner joins only once its own letters have been received, so when the meeting ends, all have.
        Nobody needs to know who writes to it, and so there is no owners-by-owners matrix.
        """
        records = self._allgather(record)
        letters = self._letters
        self._letters = []
        return records, letters

    def is_true_anywhere(self, flag: bool) -> bool:
        """Collective. Messages that arrive meanwhile are kept for the next `meet`."""
        return bool(self._allgather([flag]).any())

    def _allgather(self, record: Sequence[float]) -> Floats:
        local_record = np.array(record, np.float64)
        if self.size == 1:
            return local_record[None]
        self._poll(self._sending)
        self._sending = []
        records = np.empty((self.size, len(local_record)))
        self._poll([self._comm.Iallgather(local_record, records)])
        return records

    def _poll(self, requests: list[MPI.Request]) -> None:
        start = time.monotonic()
        while not MPI.Request.Testall(requests):
            if self._comm.Iprobe(MPI.ANY_SOURCE, MPI.ANY_TAG, self._status):
                letter = bytearray(self._status.Get_count(MPI.BYTE))
                self._comm.Recv([letter, MPI.BYTE], self._status.source, self._status.tag)
                self._letters.append((self._status.tag - 2, letter))
            elif not MPI.Request.Testall(requests):  # The probe may have completed them.
                self._watch()
                backoff.pause(time.monotonic() - start, self._sleep)
