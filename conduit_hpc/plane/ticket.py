"""What an owner gives a client to attach with. The paths name shared files, which only its user can open."""

from pathlib import Path
from typing import NamedTuple

from conduit_hpc.planning.plan import Seat


class Ticket(NamedTuple):
    seat: Seat
    channel: str
    meter: str
    owners_bell: str
    weight_buffers: list[str]
    checkpoint_slot: list[str] | None  # a learner's
    counter: str | None
    restored: str | None
    device_slots: list[bytes]  # for a GPU learner, an IPC handle for each table
    tags: list[int]
    output: Path
    restart: int
    version: int  # of the weights that the job starts with
