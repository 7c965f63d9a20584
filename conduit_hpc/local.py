"""Starts a job's ranks on this machine. Each of them runs this module."""

import io
import marshal
import os
import pickle
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle

from conduit_hpc import janitor, limits, preflight, stderr_relay
from conduit_hpc.memfd import anonymous_file
from conduit_hpc.observe.terminal import TERMINAL_VARIABLE, print_message
from conduit_hpc.plane import signals
from conduit_hpc.plane.origin import SLURM_JOB_VARIABLE
from conduit_hpc.planning.job import Job, JobError

# Open MPI would refuse more ranks than cores, and bind each to one.
_OPEN_MPI_DEFAULTS = {
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
}
_KEPT_SLURM_VARIABLES = (
    "SLURM_MEM_PER_NODE",
    "SLURM_MEM_PER_CPU",
    "SLURM_CPUS_ON_NODE",
    "SLURM_RESTART_COUNT",
)
RELAY_TIMEOUT_SECONDS = 2.0


def _count_owners(job: Job) -> int:
    """One for each GPU in use, or else one."""
    if job.owners.count or job.learners.count == 1 or job.learners.device == "cpu":
        return job.owners.count or 1
    import torch

    return max(min(torch.cuda.device_count(), job.learners.count), 1)


def mpiexec() -> str:
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if found := shutil.which(os.environ.get("MPIEXEC", "mpiexec"), path=search):
        return found
    raise JobError("there is no mpiexec: install conduit_hpc's mpich extra, or load the site's MPI module")


def environment() -> dict[str, str]:
    """For mpiexec. Seeing Slurm's variables, it would spread the ranks over the allocation."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "PMI"))}
    variables = (
        _OPEN_MPI_DEFAULTS
        | kept
        | {name: os.environ[name] for name in _KEPT_SLURM_VARIABLES if name in os.environ}
    )
    if "SLURM_JOB_ID" in os.environ:
        variables[SLURM_JOB_VARIABLE] = os.environ["SLURM_JOB_ID"]
    if os.isatty(2):
        variables[TERMINAL_VARIABLE] = str(shutil.get_terminal_size().columns)
    return variables


def prepare_launch(rank_count: int) -> tuple[list[str], dict[str, str]]:
    """Return mpiexec's command and environment. Raises JobError if the ranks exceed this machine's limits."""
    preflight.check_descriptor_limit(rank_count)
    return [mpiexec(), "-n", str(rank_count)], environment() | preflight.prepare_shared_memory(rank_count)


def start_stderr_relay() -> subprocess.Popen[bytes]:
    """Return a process whose `stdin` serves as mpiexec's stderr."""
    return subprocess.Popen(
        [sys.executable, "-IS", stderr_relay.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL if sys.__stderr__ is None else None,
        start_new_session=True,
    )


def stop_stderr_relay(relay: subprocess.Popen[bytes]) -> None:
    """If its reader is stalled, as a pager is, it stays behind and delivers the rest later."""
    with suppress(subprocess.TimeoutExpired):
        relay.communicate(timeout=RELAY_TIMEOUT_SECONDS)


def run_command(ranks: int, arguments: list[str]) -> int:
    """Runs Python with these arguments on each of the ranks, and returns the exit status."""
    command, variables = prepare_launch(ranks)
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(
        [sys.executable, "-IS", janitor.__file__], start_new_session=True, **pipes
    ) as sweeper:
        assert sweeper.stdin and sweeper.stdout
        sweeper.stdout.read(1)
        if (status := _supervise([*command, sys.executable, "-u", *arguments], variables)) == 0:
            with suppress(BrokenPipeError):
                sweeper.stdin.write(b"\n")
    return status


def _prepare_mpiexec_process() -> None:
    signals.die_with_parent()
    limits.raise_descriptor_limit()


def _supervise(command: list[str], variables: dict[str, str]) -> int:
    relay = start_stderr_relay()
    launcher = subprocess.Popen(
        command,
        env=variables,
        stdin=subprocess.DEVNULL,
        stderr=relay.stdin,
        preexec_fn=_prepare_mpiexec_process,
    )
    signals.on_stop(lambda: launcher.send_signal(signal.SIGUSR1))
    try:
        status = launcher.wait()
    finally:
        launcher.kill()
        launcher.wait()
        signals.forget_stop()
        stop_stderr_relay(relay)
    return status if status >= 0 else 128 - status


class _Pickler(cloudpickle.Pickler):
    """cloudpickle drops a function's file name, without which a rank's traceback shows no source."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _scripts_environments() -> dict[str, Any]:
    """Those that the script defines and has registered with Gymnasium. No rank could import them."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    return {
        name: spec
        for name, spec in registry.items()
        if getattr(spec.entry_point, "__module__", None) == "__main__"
    }


def _pickled(call: Any) -> bytes:
    try:
        _Pickler(content := io.BytesIO()).dump((call, _scripts_environments()))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            "the job's functions go to the ranks with every outer variable that they use, and one of those "
            f"cannot ({error}): make it inside the function"
        ) from error
    return content.getvalue()


def run_ranks(job: Job, call: Any) -> int:
    """Has every rank make this call of `launch.start`, and returns the exit status.

    The call may hold functions from a script or a notebook, so it is pickled, for our own children only.
    """
    ranks = job.actors.count + job.learners.count + _count_owners(job)
    with open(anonymous_file(), "wb", buffering=0) as file:
        file.write(cloudpickle.dumps((sys.path, sys.argv, _pickled(call))))
        status = run_command(ranks, ["-m", __name__, f"/proc/{os.getpid()}/fd/{file.fileno()}"])
        if status == 0 and os.fstat(file.fileno()).st_size:  # MPICH's launcher calls this a success.
            print_message("a rank exited without returning, which ended the job")
            return 1
    return status


def _be_a_rank(path: str) -> int:
    from conduit_hpc import cli, launch

    signals.die_with_parent()
    signals.on_stop()
    sys.path[:], sys.argv[:], call = cloudpickle.loads(Path(path).read_bytes())
    (config, overrides, functions), environments = cloudpickle.loads(call)
    if environments:
        import gymnasium

        gymnasium.registry.update(environments)
    status = cli.reporting(lambda: launch.start(config, overrides, **functions))
    os.truncate(path, 0)  # tells the launcher that all ranks got to the end
    return status


if __name__ == "__main__":
    sys.exit(_be_a_rank(sys.argv[1]))
