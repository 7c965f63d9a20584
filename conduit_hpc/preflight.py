"""Checks before MPI starts, for limits at which it would crash or hang without naming the cause."""

import os

from conduit_hpc import limits
from conduit_hpc.planning.job import JobError
from conduit_hpc.units import readable_size

# MPICH maps 1,036 KiB for each rank of a node, and touching a page that does not fit raises SIGBUS.
MIN_SHM_BYTES_PER_RANK = 1100 << 10
# UCX's POSIX transport adds over 4 MiB. Its System V transport does the same job outside /dev/shm.
UCX_SHM_BYTES_PER_RANK = 8 << 20
# MPICH's launcher has four pipes and sockets for each rank, and a rank needs some for MPI and its imports.
DESCRIPTORS_PER_RANK, BASE_DESCRIPTORS = 4, 48


def prepare_shared_memory(rank_count: int) -> dict[str, str]:
    """Return variables with which `rank_count` ranks fit this node's /dev/shm, or raise JobError."""
    free_bytes = limits.get_free_shm_bytes()
    if free_bytes < (required_bytes := rank_count * MIN_SHM_BYTES_PER_RANK):
        raise JobError(
            f"/dev/shm has {readable_size(free_bytes)} free, and MPI needs at least "
            f"{readable_size(required_bytes)} there: enlarge it, as with Docker's --shm-size=8g"
        )
    if free_bytes < rank_count * UCX_SHM_BYTES_PER_RANK and "UCX_TLS" not in os.environ:
        return {"UCX_TLS": "^posix"}
    return {}


def check_descriptor_limit(rank_count: int) -> None:
    """For a launcher that starts `rank_count` ranks on this machine."""
    required_count = BASE_DESCRIPTORS + DESCRIPTORS_PER_RANK * rank_count
    if (limit := limits.get_descriptor_limit()) < required_count:
        raise JobError(
            f"the job needs {required_count:,} open files, and the hard limit is {limit:,}: raise ulimit -n"
        )
