"""Runs this process as one rank of a job, from the first check to the last barrier."""

import errno
import importlib.util
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from conduit_hpc import compiling, limits
from conduit_hpc.heap import uncollected
from conduit_hpc.observe.terminal import print_message, write_stderr
from conduit_hpc.plane.origin import claim
from conduit_hpc.plane.world import World
from conduit_hpc.planning.fabric import FabricMap
from conduit_hpc.planning.imports import function_named
from conduit_hpc.planning.job import Job, JobError
from conduit_hpc.transport import backoff

if TYPE_CHECKING:
    from conduit_hpc.plane.lobby import Lobby
    from conduit_hpc.planning.plan import Plan, Seat

Functions = Mapping[str, Callable[[Any], object] | None]  # by role
DESCRIPTORS_PER_CLIENT = 3  # its channel, its meter, and a buffer for requests


def _function(role: str, job: Job, functions: Functions) -> Callable[[Any], object]:
    named = (job.actors if role == "actor" else job.learners).run
    return function_named(f"{role}s.run", functions.get(role) or named, role)


def _make_output(job: Job) -> None:
    if job.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise JobError("tensorboard: install conduit_hpc's tensorboard extra")
    output_directory = Path(job.output).expanduser()
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise JobError(f"output: cannot make the folder '{job.output}': {error.strerror}") from None


def _check_output(job: Job) -> None:
    try:
        tempfile.TemporaryFile(dir=Path(job.output).expanduser()).close()
    except OSError as error:
        raise JobError(f"output: cannot write to '{job.output}': {error.strerror}") from None


def _prepare_descriptors(plan: "Plan", seat: "Seat") -> None:
    if seat.role != "owner":
        return
    limits.raise_descriptor_limit()
    client_count = sum(other.owner == seat.index for other in plan.seats if other.role != "owner")
    required_count = limits.count_open_descriptors() + DESCRIPTORS_PER_CLIENT * client_count
    if required_count > limits.get_descriptor_limit():
        raise JobError(
            f"{seat.name} needs {required_count:,} descriptors for {client_count:,} clients, which exceeds "
            f"{limits.describe_descriptor_limit()}: raise it, or owners.count"
        )


@uncollected()
def load_kernels(world: World) -> None:
    """One rank a node goes first, so that the others find the kernels compiled."""
    importlib.import_module("torch")
    if world.rank:  # One line is enough for a job.
        compiling.notice.is_pending = False
    if world.node.rank == 0:
        importlib.import_module("conduit_hpc.plane.roles")
    backoff.barrier(world.comm)
    importlib.import_module("conduit_hpc.plane.roles")


def join(
    world: World,
    read: Callable[[], tuple[Job, Path | None, FabricMap | None]],
    functions: Functions,
    lobby: "Lobby | None" = None,
) -> None:
    """Raises the same JobError on every rank if the job cannot start. Any other failure aborts them all.

    With a `lobby`, all ranks are owners.
    """
    name = f"rank {world.rank}"
    started, held = False, ExitStack()
    try:
        job, folder, fabric = world.on_one(0, read)
        if folder and str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        load_kernels(world)

        from conduit_hpc.plane.roles import Rank
        from conduit_hpc.plane.survey import survey
        from conduit_hpc.planning.placer import place

        nodes = survey(job, fabric, world)
        if lobby:
            job, plan = lobby.plan(job, nodes, folder)
        else:
            plan = place(job, nodes, world.on_one)
        seat = plan.all("owner")[world.rank] if lobby else plan.seats[world.rank]
        name = seat.name
        function = world.together(
            lambda: None if seat.role == "owner" else _function(seat.role, job, functions)
        )
        world.together(lambda: _prepare_descriptors(plan, seat))
        world.together(lambda: _make_output(job))
        world.on_one(0, lambda: _check_output(job))
        if job.resume or not lobby:  # A framework's trials all serve under its one default output.
            world.on_one(0, lambda: claim(Path(job.output).expanduser(), held))
        rank = Rank(job, plan, seat, world)
        started = True
        if world.rank == 0:
            print_message(f"{plan.summary()}; output in {job.output}")
        if function:
            rank.work(function)
        else:
            rank.serve(lobby.open if lobby else None)
    except KeyboardInterrupt:
        world.abort(130)
    except BaseException as error:
        if isinstance(error, JobError) and not started:
            raise
        if isinstance(error, OSError) and error.errno == errno.EMFILE:
            name += f" has reached {limits.describe_descriptor_limit()} and"
        write_stderr(f"\nconduit: {name} failed, which ends the job.\n{traceback.format_exc()}")
        world.abort(1)
    finally:
        held.close()
