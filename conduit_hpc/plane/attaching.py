"""Makes a client of this process. It goes on from wherever the seat's last client left off."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from conduit_hpc.memory import memory_on
from conduit_hpc.observe.meter import Meter
from conduit_hpc.plane.client import Plane
from conduit_hpc.plane.client_table import ClientTable
from conduit_hpc.plane.learner_table import LearnerTable
from conduit_hpc.plane.link import Link
from conduit_hpc.plane.slots import DeviceSlots, HostSlots
from conduit_hpc.plane.ticket import Ticket
from conduit_hpc.plane.watch import Watch
from conduit_hpc.planning.job import Job
from conduit_hpc.planning.plan import Plan
from conduit_hpc.table import ids
from conduit_hpc.transport.bell import SharedBell
from conduit_hpc.transport.channel import Channel


def attach(
    job: Job, plan: Plan, ticket: Ticket, channel: Channel, watch: Watch, comm: Any, attached: ExitStack
) -> tuple[Plane, Link]:
    """`attached` gets what has to be undone before the owner frees its memory."""
    seat = ticket.seat
    link = Link(seat.name, channel, Meter(ticket.meter), SharedBell(ticket.owners_bell), watch)
    device = torch.device(seat.device)
    tables: dict[str, ClientTable] = {}
    for index, (table, tag) in enumerate(zip(plan.tables, ticket.tags, strict=True)):
        ids.hold_tag(tag, link)
        if (landing := channel.lanes[index].landing) is None:
            tables[table.name] = ClientTable(table, index, tag, link)
            continue
        slots: HostSlots | DeviceSlots
        if ticket.device_slots:
            memory: Any = memory_on(device)
            columns = memory.open(ticket.device_slots[index], landing.slots * landing.slot_size)
            attached.callback(memory.close, columns)
            slots = DeviceSlots(table.delivered.schema, landing, memory, columns)
        else:
            slots = HostSlots(table.delivered.schema, table.batch_size, landing, max(table.grain.prefetch, 1))
        tables[table.name] = LearnerTable(
            table, index, tag, link, landing, slots, device, job.actors.count > 0
        )
    channel.visits.set((visit := channel.visits.get()) + 1)
    seed, size = _seed(job.seed, ticket, visit), len(plan.all(seat.role))
    return Plane(ticket, size, comm, link, tables, seed, job), link


def _seed(seed: int, ticket: Ticket, visit: int) -> int:
    """Distinct for every client and start, far apart, and small enough for any library to take."""
    sequence = np.random.SeedSequence(seed, spawn_key=[visit] * (visit > 0))
    return (int(sequence.generate_state(ticket.restart + 1)[-1]) + ticket.seat.number * 0x9E3779B1) % 2**31
