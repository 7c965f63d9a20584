"""`python -m conduit_hpc.launch job.yaml [key.path=value ...]`, and `conduit.run` for scripts.

Under srun or mpiexec this process joins the job as one rank. Otherwise it starts the ranks itself.
"""

import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from conduit_hpc import config as job_files
from conduit_hpc import local, preflight
from conduit_hpc.config import Config
from conduit_hpc.plane import signals
from conduit_hpc.planning.job import JobError

if TYPE_CHECKING:
    from conduit_hpc.plane.world import World

REFUSED = 2  # the exit status of a job that could not start

_RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_RANK_VARIABLES = (
    "MPI_LOCALRANKID",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)
_LOCAL_SIZE_VARIABLES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "PALS_LOCAL_SIZE")


def _variable(names: Sequence[str]) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def tasks() -> int:
    """As many as the launcher has started."""
    return _variable(_SIZE_VARIABLES) or 1


def task() -> int:
    return _variable([*_RANK_VARIABLES, "SLURM_PROCID"]) or 0


def is_a_rank() -> bool:
    """A lone task of srun, such as an interactive shell, is free to start ranks of its own."""
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        return _variable(_SIZE_VARIABLES) != 1
    return _variable(_RANK_VARIABLES) is not None


def _exit_silently() -> NoReturn:
    time.sleep(2)  # The launcher may end the task that has the message, unheard, as soon as this one fails.
    sys.exit(REFUSED)


def _prepare_shared_memory() -> None:
    """If /dev/shm is too small, the first task of the node raises JobError, and the others exit."""
    rank_count = _variable(_LOCAL_SIZE_VARIABLES) or tasks() // (_variable(["SLURM_STEP_NUM_NODES"]) or 1)
    try:
        os.environ.update(preflight.prepare_shared_memory(rank_count))
    except JobError:
        if _variable(_LOCAL_RANK_VARIABLES):
            _exit_silently()
        raise


def enter_world() -> "World":
    """Starts MPI, and checks that it has found the other tasks."""
    if "mpi4py.MPI" not in sys.modules:
        _prepare_shared_memory()

    from conduit_hpc.plane.world import World

    world = World()
    if world.size == 1 and tasks() > 1:
        if task():
            _exit_silently()
        raise JobError(
            f"the {tasks()} tasks started as separate MPI worlds of one. Pass --mpi=pmi2 to srun for MPICH, "
            "or --mpi=pmix for Open MPI (`srun --mpi=list` has the choices); with mpiexec, use the one that "
            "comes with mpi4py's MPI library"
        )
    return world


def _join(config: Config, overrides: Sequence[str], functions: dict[str, Any]) -> None:
    """The first rank raises JobError if the job cannot start, and the others leave quietly."""
    signals.die_with_parent()
    signals.on_stop()
    world = enter_world()

    from conduit_hpc.plane.join import join

    try:
        join(world, lambda: job_files.load_whole(config, overrides), functions)
    except JobError:
        if world.rank:
            sys.exit(REFUSED)  # MPI's finalisation waits for the first rank, so its message gets out.
        raise
    signals.forget_stop()


def start(config: Config, overrides: Sequence[str] = (), **functions: Any) -> int:
    """The job's exit status."""
    if is_a_rank():
        _join(config, overrides, functions)
        return 0
    job, _ = job_files.load(config, overrides)
    return local.run_ranks(job, (config, overrides, functions))


def run(
    config: Config,
    *,
    actor: Callable[[Any], object] | None = None,
    learner: Callable[[Any], object] | None = None,
) -> None:
    """Runs a job, from a job file or a mapping like one, and returns when it has ended.

    `actor` and `learner` take the place of the job's `run` keys.
    """
    if isinstance(config, Mapping) and actor:
        config = {"actors": {}, **config}
    if status := start(config, actor=actor, learner=learner):
        raise RuntimeError(f"the job failed with exit status {status}; its ranks have printed why")


def main(arguments: Sequence[str] | None = None) -> int:
    from conduit_hpc import cli

    return cli.main(["launch", *(sys.argv[1:] if arguments is None else arguments)])


if __name__ == "__main__":
    sys.exit(main())
