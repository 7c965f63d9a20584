"""The owners' side of `serve`: seats for clients that are no ranks, and the file in which those find them."""

import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle

from conduit_hpc.plane.world import World
from conduit_hpc.planning.fabric import Nodes
from conduit_hpc.planning.job import Job

if TYPE_CHECKING:
    from conduit_hpc.plane.owner import Owner
    from conduit_hpc.plane.ticket import Ticket
    from conduit_hpc.planning.plan import Plan


class Lobby:
    def __init__(self, world: World, on_open: Callable[[str, dict[str, str], "Owner"], None]) -> None:
        """`on_open` gets a token, and each host's file, which starts with that."""
        self._world, self._on_open = world, on_open

    def plan(self, job: Job, nodes: Nodes, folder: Path | None) -> tuple[Job, "Plan"]:
        """Every node gets as many seats as the job counts, since nobody knows where the clients will run."""
        from conduit_hpc.planning.placer import place

        counts = {"owners": self._world.size} | {
            role: getattr(job, role).count * len(nodes) for role in ("actors", "learners")
        }
        guests, seated, first = job.actors.count + job.learners.count, [], 0
        for node in nodes:
            seated.append(replace(node, ranks=tuple(range(first, first := first + len(node.ranks) + guests))))
        job = job.model_copy(
            update={
                role: getattr(job, role).model_copy(update={"count": count}) for role, count in counts.items()
            }
        )
        self._folder, self._job = folder, job
        self._plan = place(job, seated, lambda _, action: self._world.on_one(0, action))
        return job, self._plan

    def open(self, tickets: list["Ticket"], owner: "Owner") -> None:
        from conduit_hpc.memory.shared import SharedFile

        world = self._world
        token = world.comm.bcast(secrets.token_hex(16))
        self._file = SharedFile() if world.node.rank == 0 else None
        if self._file:
            content = cloudpickle.dumps((self._job, self._plan, tickets, {"an owner": os.getpid()}))
            self._file.file.write(token.encode() + cloudpickle.dumps((self._folder, content)))
        files = world.share((world.hostname, self._file.path) if self._file else None)
        self._on_open(token, dict(filter(None, files)), owner)
