"""What an owner has to work with, and shares among its parts."""

from dataclasses import dataclass
from pathlib import Path

from mpi4py import MPI

from conduit_hpc.memory import Memory
from conduit_hpc.observe.meter import Meter
from conduit_hpc.plane.checkpoint_slot import CheckpointSlot
from conduit_hpc.plane.origin import Origin
from conduit_hpc.planning.job import Job
from conduit_hpc.planning.plan import Plan, Seat
from conduit_hpc.transport.channel import Channel
from conduit_hpc.transport.noticeboard import Noticeboard


@dataclass(frozen=True)
class Post:
    job: Job
    plan: Plan
    seat: Seat
    comm: MPI.Intracomm  # the owners'
    output: Path
    memory: Memory  # its GPU's, or the host's if it has none
    cores: float  # its own and its clients' share of the node's
    meter: Meter
    channels: dict[Seat, Channel]  # its clients'
    meters: dict[Seat, Meter]
    checkpoint_slots: dict[int, CheckpointSlot]  # by learner
    counters: dict[Seat, Noticeboard]  # for requests to keyed tables, if the job has any
    origin: Origin
    has_guests: bool  # Its clients are no ranks, and may come and go.
