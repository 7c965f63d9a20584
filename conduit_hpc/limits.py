"""The operating system's limits that a job can reach: file descriptors, and the size of /dev/shm."""

import math
import os
import resource
import shutil
from contextlib import suppress

SHM_DIRECTORY = "/dev/shm"


def get_free_shm_bytes() -> float:
    """Return infinity for a tmpfs without a size limit, and without /dev/shm, for which MPI has fallbacks."""
    with suppress(OSError):
        if (usage := shutil.disk_usage(SHM_DIRECTORY)).total:
            return usage.free
    return math.inf


def get_descriptor_limit() -> int:
    """Return the hard limit, up to which owners and mpiexec raise their soft limit."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def raise_descriptor_limit() -> None:
    with suppress(OSError, ValueError):  # The hard limit may exceed the kernel's fs.nr_open.
        resource.setrlimit(resource.RLIMIT_NOFILE, (get_descriptor_limit(), get_descriptor_limit()))


def count_open_descriptors() -> int:
    return len(os.listdir("/proc/self/fd"))


def describe_descriptor_limit() -> str:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return f"the limit of {soft_limit:,} open files (ulimit -n, RLIMIT_NOFILE)"
