"""Gives each rank its role, joins clients to owners, and takes it all down again."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
import torch
from mpi4py import MPI

from conduit_hpc.fork import ForkGuard
from conduit_hpc.memory import memory_on
from conduit_hpc.observe.meter import Meter
from conduit_hpc.plane import process_group, signals, weights
from conduit_hpc.plane.attaching import attach
from conduit_hpc.plane.checkpoint_slot import CheckpointSlot
from conduit_hpc.plane.client import Plane
from conduit_hpc.plane.link import Expired
from conduit_hpc.plane.origin import find_origin
from conduit_hpc.plane.owner import Owner
from conduit_hpc.plane.post import Post
from conduit_hpc.plane.relay import WeightBroadcaster
from conduit_hpc.plane.stock import Stock, make_stock
from conduit_hpc.plane.survey import take_cores
from conduit_hpc.plane.ticket import Ticket
from conduit_hpc.plane.watch import Watch
from conduit_hpc.plane.world import World
from conduit_hpc.planning.job import Job
from conduit_hpc.planning.plan import Plan, Seat
from conduit_hpc.table import ids
from conduit_hpc.transport import backoff
from conduit_hpc.transport.bell import SharedBell
from conduit_hpc.transport.channel import Channel
from conduit_hpc.transport.noticeboard import Noticeboard
from conduit_hpc.transport.tensor_block import write_tensors
from conduit_hpc.transport.weight_buffers import WeightBuffers

ROLES = ("owner", "learner", "actor")


def _exit_forked_child(error: BaseException | None) -> NoReturn:
    """End a child that has left the client's function, before it can run the rank's cleanup or MPI's."""
    status = 1
    with suppress(BaseException):
        if error is None or isinstance(error, Expired):
            status = 0
        elif not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            status = error.code or 0
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


def _run_client(function: Callable[[Plane], object], plane: Plane, fork_guard: ForkGuard) -> None:
    """Return, in the rank's own process only, once `function` has ended without an error."""
    try:
        function(plane)
    except BaseException as error:
        if fork_guard.is_inherited:
            _exit_forked_child(error)
        is_clean_exit = isinstance(error, SystemExit) and error.code in (None, 0)
        if not (is_clean_exit or isinstance(error, Expired)):
            raise
    if fork_guard.is_inherited:
        _exit_forked_child(None)


class Rank:
    """This process's part in a planned job. Every method is collective."""

    def __init__(self, job: Job, plan: Plan, seat: Seat, world: World) -> None:
        self._job, self._plan, self._world = job, plan, world
        self.seat = seat
        self._output = Path(job.output).expanduser().resolve()
        self._comm: Any = world.comm.Split(ROLES.index(seat.role), seat.index)
        self._cores = take_cores(plan, seat, world)
        if seat.gpu is not None:
            torch.cuda.set_device(seat.gpu)
        self._watch = Watch(dict(world.node.allgather((seat.name, os.getpid()))))
        seed = np.random.SeedSequence(job.seed)
        self._origin = origin = world.on_one(0, lambda: find_origin(job, self._output))
        saved = origin.manifest["tables"] if origin.path else {}
        for entry in saved.values():
            ids.hold_tag(entry["tag"], self)
        tags = [saved[name]["tag"] if name in saved else ids.new_tag(seed, self) for name in job.tables]
        self._tags = world.comm.bcast(tags)
        # A node's first rank is always an owner.
        node_memory = (SharedBell(), WeightBuffers()) if world.node.rank == 0 else None
        bell_path, buffer_paths = world.node.bcast(
            node_memory and (node_memory[0].path, node_memory[1].paths)
        )
        if seat.role == "owner":
            self._bell, self._weight_buffers = node_memory or (
                SharedBell(bell_path),
                WeightBuffers(buffer_paths),
            )
        self._clients = [
            other for other in plan.all("learner") + plan.all("actor") if other.owner == seat.index
        ]
        self._stocks: list[Stock] = []
        self._restored: dict[Seat, Noticeboard] = {}
        world.together(self._take_stock if seat.role == "owner" else lambda: None)

    def _take_stock(self) -> None:
        """An owner makes its shards, and posts what a checkpoint has for its clients."""
        job, origin, self._memory = self._job, self._origin, memory_on(self.seat.device)
        with origin.opened() as checkpoint:
            for index, (name, tag) in enumerate(zip(job.tables, self._tags, strict=True)):
                saved = checkpoint.table(name) if checkpoint and name in origin.manifest["tables"] else None
                self._stocks.append(
                    make_stock(
                        job, self._plan, index, self.seat.index, self._memory, tag, origin.restart, saved
                    )
                )
            if not checkpoint:
                return
            from conduit_hpc.plane.saved_state import load_state, load_weights

            if origin.version and self._world.node.rank == 0:
                archive = checkpoint.archive(origin.manifest["weights"]["owner"])
                weights.publish_weights(self._weight_buffers, origin.version, load_weights(archive))
            states, boards = origin.manifest["states"], dict[int, Noticeboard]()
            for client in self._clients:
                owner, learner = states[client.index % len(states) if client.role == "learner" else 0]
                if learner not in boards:
                    boards[learner] = Noticeboard()
                    write_tensors(load_state(checkpoint.archive(owner), learner), boards[learner].begin_write)
                    boards[learner].commit_write(1)
                self._restored[client] = boards[learner]

    def serve(self, announce: Callable[[list[Ticket], Owner], None] | None = None) -> None:
        """With `announce`, the clients are no ranks. It gets their tickets, and they may come and go."""
        plan, traces, clients = self._plan, self._job.trace, self._clients
        post = Post(
            *(self._job, plan, self.seat, self._comm, self._output, self._memory, self._cores),
            Meter(traces=traces),
            {client: Channel(plan.lanes(client)) for client in clients},
            {client: Meter(traces=traces) for client in clients},
            {client.index: CheckpointSlot() for client in clients if client.role == "learner"},
            {client: Noticeboard() for client in clients if self._job.keyed},
            self._origin,
            has_guests=announce is not None,
        )
        broadcaster = self._create_broadcaster(post.meter)
        owner = Owner(post, self._stocks, self._watch, self._bell, self._weight_buffers, broadcaster)
        self._stocks.clear()
        tickets = self._swap_tickets([self._ticket(client, post, owner) for client in clients])
        signals.on_stop(owner.ask_to_stop)
        self._start()
        if announce:
            announce(tickets, owner)
        owner.serve()
        self._finish()  # Clients have detached.
        owner.free()

    def _create_broadcaster(self, meter: Meter) -> WeightBroadcaster | None:
        if len(self._plan.nodes) == 1:
            return None
        comm = self._comm.Split(0 if self._world.node.rank == 0 else MPI.UNDEFINED, self.seat.node)
        if not comm:
            return None
        root = self._plan.all("learner")[0].node
        return WeightBroadcaster(self._weight_buffers, comm, root, meter.note("weights relay"))

    def work(self, function: Callable[[Plane], object]) -> None:
        seat, plan = self.seat, self._plan
        (ticket,) = (ticket for ticket in self._swap_tickets([]) if ticket.seat == seat)
        channel = Channel(plan.lanes(seat), ticket.channel)
        signals.on_stop(lambda: channel.wants_stop.set(1))
        attached = ExitStack()  # not unwound on failure, when the GPU may never answer
        plane, link = attach(self._job, plan, ticket, channel, self._watch, self._comm, attached)
        if seat.role == "learner" and self._comm.size > 1:
            process_group.start(seat, self._comm)
            attached.callback(process_group.stop)
        self._start()
        link.meter.begin()
        _run_client(function, plane, link.fork_guard)
        link.meter.end()
        sys.stdout.flush()
        channel.returned.set(1)
        attached.close()
        self._finish()

    def _ticket(self, client: Seat, post: Post, owner: Owner) -> Ticket:
        is_learner, restored, memory = (
            client.role == "learner",
            self._restored.get(client),
            cast(Any, post.memory),
        )
        columns = [table.runways[client.index].columns for table in owner.tables if is_learner]
        return Ticket(
            seat=client,
            channel=post.channels[client].path,
            meter=post.meters[client].path,
            owners_bell=self._bell.path,
            weight_buffers=self._weight_buffers.paths,
            checkpoint_slot=post.checkpoint_slots[client.index].paths if is_learner else None,
            counter=post.counters[client].path if post.counters else None,
            restored=restored.path if restored else None,
            device_slots=[memory.export(block) for block in columns if block.on_device],
            tags=self._tags,
            output=self._output,
            restart=self._origin.restart,
            version=self._origin.version,
        )

    def _swap_tickets(self, tickets: list[Ticket]) -> list[Ticket]:
        """All of this node's."""
        backoff.barrier(self._world.comm)
        return [ticket for issued in self._world.node.allgather(tickets) for ticket in issued]

    def _start(self) -> None:
        backoff.barrier(self._world.comm)
        self._world.unlink_mpi_files()

    def _finish(self) -> None:
        backoff.until(self._world.comm.Ibarrier().Test, self._watch.check)
