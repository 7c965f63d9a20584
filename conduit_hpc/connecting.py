"""`conduit.connect`: takes a seat with the owners that `serve` has started on this node."""

import errno
import gc
import os
import socket
import sys
import time
from contextlib import ExitStack
from typing import Any

import cloudpickle
import torch

from conduit_hpc.limits import describe_descriptor_limit
from conduit_hpc.plane.attaching import attach
from conduit_hpc.plane.client import Plane
from conduit_hpc.plane.ticket import Ticket
from conduit_hpc.plane.watch import Watch
from conduit_hpc.serving import Address
from conduit_hpc.table.checks import whole_number
from conduit_hpc.transport.channel import Channel

CONNECT_TIMEOUT_SECONDS = 2.0  # for an exiting client to release its slot


def _read_lobby(address: Address) -> Any:
    if (host := socket.gethostname()) not in address.files:
        raise ConnectionError(f"no owner runs on {host}, only on {', '.join(address.files):.200}")
    try:
        with open(os.open(address.files[host], os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            # Only the owners can have written the token, and nothing else is unpickled.
            is_ours = os.fstat(file.fileno()).st_uid == os.geteuid() and file.seekable()
            content = (
                file.read() if is_ours and file.read(len(address.token)) == address.token.encode() else None
            )
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise ConnectionError(f"connect has reached {describe_descriptor_limit()}") from None
        content = None
    if content is None:
        raise ConnectionError("the owners at this address have stopped, or are another user's")
    folder, content = cloudpickle.loads(content)
    if folder and str(folder) not in sys.path:
        sys.path.append(str(folder))
    return cloudpickle.loads(content)


def _select_tickets(tickets: list[Ticket], role: str, rank: int | None) -> list[Ticket]:
    """Return the client slots to try, in order, from those of `role` on this node."""
    tickets = sorted(
        (ticket for ticket in tickets if ticket.seat.role == role), key=lambda ticket: ticket.seat.index
    )
    rank_name = "rank"
    if rank is None:
        if role != "learner" or not os.environ.get("LOCAL_RANK", "").isdecimal():
            return tickets
        rank = int(os.environ["LOCAL_RANK"])
        rank_name = "LOCAL_RANK"
        if not torch.distributed.is_torchelastic_launched():  # Another launcher's is only a preference.
            return tickets[rank:] + tickets[:rank]
    if rank >= len(tickets):
        raise ConnectionError(
            f"{rank_name}={rank} names no client slot, since this node has {len(tickets)} for {role}s: "
            f"raise {role}s.count"
        )
    return [tickets[rank]]


def connect(address: Address, role: str = "learner", *, rank: int | None = None) -> Plane:
    """Attach to a client slot for `role`, until the plane and its batches are gone, or the process.

    `rank` counts this node's slots from 0. Its default is LOCAL_RANK for a learner under torchrun, and
    otherwise the first free slot. Raises ConnectionError if none is free within CONNECT_TIMEOUT_SECONDS.
    """
    if role not in ("actor", "learner"):
        raise ValueError(f"role must be 'actor' or 'learner', not {role!r}")
    if rank is not None:
        rank = whole_number("rank", rank, least=0)
    job, plan, all_tickets, owners = _read_lobby(address)
    tickets = _select_tickets(all_tickets, role, rank)
    deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
    while tickets and time.monotonic() < deadline:
        for ticket in tickets:
            if (channel := Channel(plan.lanes(ticket.seat), ticket.channel)).claim():
                plane, link = attach(job, plan, ticket, channel, Watch(owners), None, ExitStack())
                link.meter.begin()
                return plane
        gc.collect()  # which finds a plane that this process has let go of
        time.sleep(0.05)
    if len(tickets) < sum(ticket.seat.role == role for ticket in all_tickets):
        raise ConnectionError(
            f"the client slot of {tickets[0].seat.name} is in use: pass another rank, or release the plane "
            "and the batches that hold it"
        )
    raise ConnectionError(f"all {len(tickets)} seats for {role}s on this node are taken: raise {role}s.count")
