"""Finds out what nodes a running job has, and keeps each rank to its share of the cores."""

import os
from dataclasses import replace

import torch

from conduit_hpc.memory import HOST
from conduit_hpc.plane.world import World
from conduit_hpc.planning.fabric import FabricMap, Node, Nodes, NodeType
from conduit_hpc.planning.hardware import Hardware
from conduit_hpc.planning.job import Job, JobError
from conduit_hpc.planning.plan import Plan, Seat
from conduit_hpc.planning.probe import Probe

BRIEF_SECONDS = 0.03


def _look_up(fabric: FabricMap, world: World, hardware: Hardware) -> NodeType:
    try:
        return fabric.type_of(world.hostname, hardware.node)
    except ValueError as error:
        raise JobError(f"fabric: {error}") from None


def survey(job: Job, fabric: FabricMap | None, world: World) -> Nodes:
    """Collective. Without a map, it probes briefly wherever there is a choice, on host paths alone."""
    devices = {
        job.learners.device,
        job.actors.device,
        *(t.device for t in job.tables.values() if t.device == "cuda"),
    }
    found = world.together(
        lambda: Hardware(devices != {"cpu"} or fabric is not None) if world.node.rank == 0 else None
    )
    hardware: Hardware = world.node.bcast(found)
    kind = world.together(lambda: _look_up(fabric, world, hardware)) if fabric else hardware.node
    ranks = tuple(world.node.allgather(world.rank))
    mine = Node(world.hostname, kind, ranks, HOST.available(), hardware.free_gpu_memory) if found else None
    nodes = [node for node in world.share(mine) if node]
    if fabric or len(nodes) == 1 or (job.placement.rows == "even" and job.placement.path != "auto"):
        return nodes
    probe = Probe(world.comm, world.node, hardware, BRIEF_SECONDS)
    for path in ("two_sided", "rma") if job.placement.path != "two_sided" else ("two_sided",):
        probe.time_transfers(path)
    return [replace(node, kind=kind) for node, kind in zip(nodes, probe.node_types(), strict=True)]


def take_cores(plan: Plan, seat: Seat, world: World) -> float:
    """Returns the cores for each owner that shares them, with its clients.

    Collective. Memory lands in the NUMA domain that first touches it, so this comes first.
    """
    allowed = set().union(*world.node.allgather(os.sched_getaffinity(0)))
    domains = [domain.core_set & allowed for domain in plan.nodes[seat.node].kind.numa]
    if sum(map(bool, domains)) > 1 and domains[seat.numa]:
        os.sched_setaffinity(0, domains[seat.numa])
    # Torch would start a thread for every core in every rank. An owner's only use cores that are idle.
    cores, is_owner = os.sched_getaffinity(0), seat.role == "owner"
    ranks = world.node.allgather((is_owner, seat.owner, cores))
    rivals = [owner for owner, _, theirs in ranks if theirs & cores]
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(len(cores) // (sum(rivals) if is_owner else len(rivals)), 1))
    household = set().union(*(theirs for _, owner, theirs in ranks if owner == seat.owner))
    return len(household) / sum(owner for owner, _, theirs in ranks if theirs & household)
