"""`conduit.serve`: owners alone, for clients that are no MPI ranks. Each owner runs this module."""

import base64
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle

from conduit_hpc import cli, launch, local
from conduit_hpc import config as job_files
from conduit_hpc.config import Config
from conduit_hpc.plane import signals
from conduit_hpc.planning.job import JobError

CLOSING_SECONDS = 30
_ANSWER = b"conduit serves: "


class _Processes(NamedTuple):
    launcher: subprocess.Popen[bytes]
    stderr_relay: subprocess.Popen[bytes]

    def kill(self) -> None:
        self.launcher.kill()
        self.launcher.wait()
        local.stop_stderr_relay(self.stderr_relay)


_processes_by_token: dict[str, _Processes] = {}


def _release_inherited_processes() -> None:
    """A forked child must neither stop its parent's owners, nor keep open the pipe whose end stops them."""
    while _processes_by_token:
        for process in _processes_by_token.popitem()[1]:
            for pipe in filter(None, [process.stdin, process.stdout]):
                pipe.close()
            process.returncode = 0  # It is not this process's child, so there is nothing to wait for.


os.register_at_fork(after_in_child=_release_inherited_processes)


@dataclass(frozen=True)
class Address:
    """Plain data, which any process of the same user on the owners' nodes can `connect` to."""

    token: str
    files: dict[str, str]  # by host

    def close(self) -> None:
        """Stops the owners, if this process has started them. Its end does too."""
        if processes := _processes_by_token.pop(self.token, None):
            with suppress(subprocess.TimeoutExpired):
                processes.launcher.communicate(b"\n", CLOSING_SECONDS)
            processes.kill()

    def __enter__(self) -> "Address":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _launcher(owners: int | None) -> tuple[list[str], dict[str, str]]:
    """In an allocation of several nodes, it starts as many owners on each."""
    if (nodes := int(os.environ.get("SLURM_JOB_NUM_NODES", 1))) == 1:
        return local.prepare_launch(owners or 1)
    if (owners := owners or nodes) % nodes:
        raise JobError(f"owners.count: {owners} cannot be shared evenly among the allocation's {nodes} nodes")
    step = [
        f"--nodes={nodes}",
        f"--ntasks={owners}",
        f"--ntasks-per-node={owners // nodes}",
        "--overlap",
        "--kill-on-bad-exit=1",
    ]
    return ["srun", *step, f"--mpi={os.environ.get('SLURM_MPI_TYPE', 'pmi2')}", "--input=0"], dict(os.environ)


def serve(config: Config) -> Address:
    """Starts a job's owners, and returns once they are ready. Its `count`s are the seats on each node."""
    job, _ = job_files.load(config)
    command, environment = _launcher(job.owners.count)
    relay = local.start_stderr_relay()
    launcher = subprocess.Popen(
        [*command, sys.executable, "-u", "-m", __name__],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=relay.stdin,
    )
    processes = _Processes(launcher=launcher, stderr_relay=relay)
    assert launcher.stdin and launcher.stdout
    try:
        # It may hold a script's functions, so it is pickled, for our own children only.
        launcher.stdin.write(
            base64.b64encode(cloudpickle.dumps((sys.path, cloudpickle.dumps(config)))) + b"\n"
        )
        launcher.stdin.flush()
        line = next((line for line in launcher.stdout if line.startswith(_ANSWER)), None)
        if line is None:
            raise RuntimeError("the owners did not start, and have printed why")
        if "fault" in (answer := json.loads(line.removeprefix(_ANSWER))):
            raise JobError(answer["fault"])
    except BaseException:
        processes.kill()
        raise
    _processes_by_token[answer["token"]] = processes
    return Address(**answer)


def _be_an_owner() -> int:
    signals.die_with_parent()
    world, line = launch.enter_world(), os.dup(1)
    os.dup2(2, 1)  # Nobody reads our output after the answer.

    from conduit_hpc.plane.join import join
    from conduit_hpc.plane.lobby import Lobby

    def answer(**content: Any) -> None:
        if world.rank == 0:
            os.write(line, _ANSWER + json.dumps(content).encode() + b"\n")

    def stop_with_the_caller(owner: Any) -> None:
        os.read(0, 1)  # It writes as it closes, and its end closes the pipe.
        owner.ask_to_stop()

    def on_open(token: str, files: dict[str, str], owner: Any) -> None:
        if world.rank == 0:
            threading.Thread(target=stop_with_the_caller, args=(owner,), daemon=True).start()
        answer(token=token, files=files)

    sys.path[:], config = cloudpickle.loads(
        world.on_one(0, lambda: base64.b64decode(sys.stdin.buffer.readline()))
    )
    try:
        join(world, lambda: job_files.load_whole(cloudpickle.loads(config)), {}, Lobby(world, on_open))
    except JobError as error:
        answer(fault=str(error))
    return 0


if __name__ == "__main__":
    sys.exit(cli.reporting(_be_an_owner))
