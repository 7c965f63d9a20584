"""How a rank waits. Blocking MPI calls spin, and a spinning rank takes a core from one that computes."""

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpi4py import MPI

SPIN_SECONDS = 200e-6
USUAL_PAUSE, LONGEST_PAUSE = 0.002, 0.02


def pause(waited: float, sleep: Callable[[float], object] = time.sleep) -> None:
    """Rests for a share of the time waited so far: short waits end promptly, and long ones cost nothing."""
    if waited < SPIN_SECONDS:
        os.sched_yield()
    else:
        sleep(min(waited / 4, max(waited / 32, USUAL_PAUSE), LONGEST_PAUSE))


def until(ready: Callable[[], object], meanwhile: Callable[[], None] = lambda: None) -> None:
    start = time.monotonic()
    while not ready():
        meanwhile()
        pause(time.monotonic() - start)


def barrier(comm: "MPI.Intracomm") -> None:
    """One that sleeps. Blocking collectives spin, so this goes before any that may take long."""
    until(comm.Ibarrier().Test)
