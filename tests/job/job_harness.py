"""Starts jobs from a process that never starts MPI, and holds each to a deadline."""

import atexit
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import warm_python

HERE = Path(__file__).parent
DEADLINE = 200
LAUNCH = [sys.executable, "-m", "conduit_hpc.launch"]
NUMBERS = {"capacity": 64, "batch_size": 4, "fields": {"number": {"dtype": "int64"}}}
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
TCP = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
TWO_NODES = TCP | {"MPIR_CVAR_NUM_CLIQUES": "2", "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}


def mpiexec():
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return shutil.which(os.environ.get("MPIEXEC", "mpiexec"), path=search) or pytest.fail("no mpiexec")


def on(ranks):
    return [mpiexec(), "-n", ranks]


@functools.cache
def is_mpich():
    return "HYDRA" in subprocess.run([mpiexec(), "--version"], capture_output=True, text=True).stdout


def need_mpich():
    if not is_mpich():
        pytest.skip("needs MPICH")


def need(present, what):
    """Skips the test without it, except in CI, which must have everything."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def write_job(folder, device, *, actor=None, learner=None, actors=1, learners=1, owners=1, **settings):
    """A job file. The functions are named by their module, which the ranks import."""
    job = {"output": "output", "tables": {"replay": NUMBERS}, **settings}
    job["placement"] = {"rows": "even", "path": "rma"} | job.get("placement", {})  # so that rows do cross
    for key, function, section in [
        ("actors", actor, {"count": actors if actor else 0}),
        ("learners", learner, {"count": learners, "device": device}),
        ("owners", None, {"count": owners}),
    ]:
        run = {"run": f"{function.__module__}:{function.__name__}"} if function else {}
        job[key] = section | run | job.pop(f"{key}_with", {})
    path = folder / "job.yaml"
    path.write_text(json.dumps(job))
    return path


def _environment():
    paths = [HERE, HERE.parent, HERE.parent.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    ours = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONDONTWRITEBYTECODE": ""}  # compiled once
    return {**OPEN_MPI, **os.environ, **ours}


@functools.cache
def _warm_python():
    folder = tempfile.mkdtemp()  # pytest's own are too deep for a socket's name.
    atexit.register(shutil.rmtree, folder)
    return warm_python.start(Path(folder), _environment())


class Launch:
    """A command, started in `folder`. Its processes are known by a mark in their environment.

    Unless it is `cold`, `warm_python` stands in for Python.
    """

    def __init__(self, command, folder, env=None, cold=False):
        folder.mkdir(exist_ok=True)
        self.output, self._log, self._mark = folder / "output", folder / "log.txt", uuid.uuid4().hex
        if not (cold or "PYTHONPATH" in (env or {})):
            command = [_warm_python() if word == sys.executable else word for word in command]
        self._deadline = time.monotonic() + DEADLINE
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env={**_environment(), "CONDUIT_TEST_MARK": self._mark, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def text(self):
        return self._log.read_text(errors="replace")

    def processes(self):
        found = psutil.process_iter(["environ"])  # A zombie has none.
        return [p for p in found if (p.info["environ"] or {}).get("CONDUIT_TEST_MARK") == self._mark]

    def shared_files(self):
        """The names in /dev/shm that the processes have mapped now, whether or not they still exist."""
        maps = ""
        for process in self.processes():
            with suppress(OSError):
                maps += Path(f"/proc/{process.pid}/maps").read_text()
        return {Path(name) for name in re.findall(r"/dev/shm/\S+", maps)}

    def until(self, ready, what, seconds=DEADLINE):
        deadline = min(self._deadline, time.monotonic() + seconds)
        while not ready():
            if time.monotonic() > deadline:
                left = [process.pid for process in self.kill()]
                pytest.fail(f"gave up waiting for {what}, and killed {left}:\n{self.text}", pytrace=False)
            time.sleep(0.05)

    def wait_for(self, *names, seconds=DEADLINE):
        """The results that the ranks save under these names."""

        def are_saved():
            return all((self.output / f"{name}.json").exists() for name in names)

        self.until(lambda: are_saved() or self.process.poll() is not None, names, seconds)
        assert are_saved(), self.text
        return [json.loads((self.output / f"{name}.json").read_text()) for name in names]

    def wait(self):
        """The exit status, once no process is left."""
        self.until(lambda: self.process.poll() is not None, "the job to end")
        self.until(lambda: not self.processes(), "the job's processes to go", seconds=30)
        return self.process.returncode

    def succeed(self):
        assert self.wait() == 0, self.text
        assert "Traceback" not in self.text, self.text
        return self

    def refusal(self, lines=1):
        """The one message of a job that could not start."""
        assert self.wait() == 2, self.text
        messages = re.findall(r"^conduit: (.*)", self.text, re.MULTILINE)
        assert len(messages) == lines and "Traceback" not in self.text, self.text
        return messages[-1]

    def kill(self):
        processes = self.processes()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()
        return processes


def save(plane, name, value):
    """On a rank: leaves a result for `Launch.wait_for`, as `<name>.<role><rank>`."""
    path = plane.output / f"{name}.{plane.role}{plane.rank}.part"
    path.write_text(json.dumps(value))
    path.rename(path.with_suffix(".json"))
