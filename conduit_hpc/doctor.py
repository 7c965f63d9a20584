"""`conduit doctor`: what this machine lacks, and the fix. Checks that can crash run in child processes."""

import ctypes
import json
import os
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from conduit_hpc import launch, local
from conduit_hpc.memfd import anonymous_file
from conduit_hpc.planning.job import JobError
from conduit_hpc.units import readable_size

PATIENCE = 180  # seconds for a child, which may have kernels to compile
LEAST_SHM, LEAST_FILES = 1 << 30, 1024
_ANSWER = "conduit doctor: "
_MPICH_GPU_KINDS = (0, 2)  # CUDA and HIP


class Finding(NamedTuple):
    topic: str
    state: Literal["ok", "warning", "FAULT", "skipped"]
    detail: str
    fix: str = ""


# In the children


def _loaded(name: str) -> list[str]:
    """The paths of this process's libraries whose names start so."""
    return sorted(set(re.findall(rf"/\S*/{name}[^/\s]*\.so\S*", Path("/proc/self/maps").read_text())))


def _gpu_awareness() -> bool | None:
    """None if the library has no way to say."""
    for library in map(ctypes.CDLL, _loaded("libmpi")):
        # Cray MPICH has no other query for HIP, and MPICH 3's other one for CUDA may abort.
        if hasattr(library, "MPIX_GPU_query_support"):
            answers = {kind: ctypes.c_int() for kind in _MPICH_GPU_KINDS}
            for kind, answer in answers.items():
                library.MPIX_GPU_query_support(kind, ctypes.byref(answer))
            return any(answers.values())
        names = [f"MPIX_Query_{kind}_support" for kind in ("cuda", "rocm")]
        if queries := [getattr(library, name) for name in names if hasattr(library, name)]:
            return any(query() for query in queries)
    return None


def _mpi() -> dict[str, Any]:
    from mpi4py import MPI

    version = " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].split())
    if _loaded("libamdhip64"):
        import torch  # noqa: F401 (after MPI, as in a job)

    return {
        "library": version.strip("\0"),
        "ranks": MPI.COMM_WORLD.size,
        "gpu_aware": _gpu_awareness(),
        "hip": _loaded("libamdhip64"),
    }


def _gpus() -> list[str]:
    import torch

    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def _gather() -> bool:
    from conduit_hpc import Table

    table = Table(1, device="cuda")
    table.add({"number": 7})
    return table.sample(2)["number"].tolist() == [7, 7]


def _ipc(handle: str = "") -> Any:
    """With a handle, it is the second process."""
    from conduit_hpc.memory import memory_on

    memory: Any = memory_on("cuda")
    block = memory.allocate(8)
    if handle:
        memory.copy(block.address, memory.open(bytes.fromhex(handle), 8).address, 8)
        return memory.tensor(block).tolist() == [7] * 8
    memory.tensor(block).fill_(7)
    memory.synchronize()
    return _ask("ipc", memory.export(block).hex())


def _open(path: str) -> bool:
    return Path(path).read_bytes() == b"shared"


def _ask(*question: str, launcher: Sequence[str] = ()) -> Any:
    """A child's answer. Raises RuntimeError with its last words if it has none."""
    command = [*launcher, sys.executable, "-m", "conduit_hpc.doctor", *question]
    try:  # It takes over this rank's line to the launcher, if there is one.
        child = subprocess.run(
            command,
            env=local.environment() if launcher else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PATIENCE,
            close_fds=False,
        )
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"no answer in {PATIENCE} s") from None
    if child.returncode or not (answer := re.search(f"{_ANSWER}(.*)", child.stdout)):
        lines = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
        raise RuntimeError(
            next((line for line in reversed(lines) if re.search("Error|GTL", line)), lines[-1])
        )
    return json.loads(answer[1])


# The checks


def _check_mpi(has_gpus: bool) -> Iterator[Finding]:
    try:
        mpi = _ask("mpi")
    except RuntimeError as error:
        fix = "install the mpich extra, or load the site's MPI module and build mpi4py against it"
        if "GTL" in str(error):
            fix = 'load craype-accel-*, then MPICC="cc -shared" pip install -I --no-binary=mpi4py mpi4py'
        yield Finding("MPI library", "FAULT", str(error), fix)
        return
    yield Finding("MPI library", "ok", mpi["library"])
    if len(mpi["hip"]) > 1:
        detail = f"MPI and torch load one each, so torch may see no GPU in a job: {', '.join(mpi['hip'])}"
        fix = "build torch against the system's ROCm, or mpi4py without it (MPICH_GPU_SUPPORT_ENABLED=0)"
        yield Finding("HIP runtime", "warning", detail, fix)
    if not has_gpus:
        yield Finding("GPU-aware MPI", "skipped", "no GPU")
    elif mpi["gpu_aware"]:
        yield Finding("GPU-aware MPI", "ok", "the library says so; `conduit probe` tests its RMA")
    else:
        fix = "use a GPU-aware build; on a Cray, export MPICH_GPU_SUPPORT_ENABLED=1"
        detail = "no" if mpi["gpu_aware"] is False else "unknown"
        yield Finding("GPU-aware MPI", "warning", f"{detail}, so rows may be staged through the host", fix)
    yield _check_launch(mpi)


def _check_launch(mpi: dict[str, Any]) -> Finding:
    plugin = "pmix" if "Open MPI" in mpi["library"] else "cray_shasta" if "CRAY" in mpi["library"] else "pmi2"
    if launch.is_a_rank():
        tasks, ranks, fix = (
            launch.tasks(),
            mpi["ranks"],
            f"pass --mpi={plugin} to srun, or use this library's mpiexec",
        )
    else:
        fix = "use the mpiexec of mpi4py's MPI library: name it in MPIEXEC"
        try:
            tasks, ranks = 2, _ask("mpi", launcher=[local.mpiexec(), "-n", "2"])["ranks"]
        except (JobError, RuntimeError) as error:
            if not shutil.which("srun"):
                return Finding("PMI", "FAULT", str(error), fix)
            return Finding(
                "PMI", "warning", str(error), f"check a job step: srun --mpi={plugin} -n 2 conduit doctor"
            )
    if ranks < tasks:
        return Finding("PMI", "FAULT", f"{tasks} tasks started as separate worlds of one", fix)
    return Finding("PMI", "ok", f"{ranks} ranks found each other; srun takes --mpi={plugin}")


def _check_gpus(gpus: list[str]) -> Iterator[Finding]:
    if not gpus:
        if any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd"])):
            fix = "ask for --gpus-per-node, and install a torch built for this driver"
            yield Finding("GPU runtime", "warning", "the node has a GPU driver, and torch sees no GPU", fix)
        else:
            yield Finding("GPU runtime", "skipped", "no GPU, so tables live in host memory")
        yield Finding("GPU IPC", "skipped", "no GPU")
        return
    for topic, question, detail, fix in [
        ("GPU runtime", "gather", f"{len(gpus)} x {gpus[0]}", "install the CuPy for torch's CUDA or ROCm"),
        (
            "GPU IPC",
            "ipc",
            "two processes shared memory",
            "use --gpus-per-node and --gpu-bind=none, and no MIG",
        ),
    ]:
        try:
            yield (
                Finding(topic, "ok", detail)
                if _ask(question)
                else Finding(topic, "FAULT", "wrong bytes", fix)
            )
        except RuntimeError as error:
            yield Finding(topic, "FAULT", str(error), fix)


def _check_limits() -> Iterator[Finding]:
    try:
        with open(anonymous_file(), "wb", buffering=0) as file:
            file.write(b"shared")
            _ask("open", f"/proc/{os.getpid()}/fd/{file.fileno()}")
        yield Finding("Shared memory", "ok", "two processes shared a file")
    except (OSError, RuntimeError) as error:
        yield Finding(
            "Shared memory", "FAULT", str(error), "run a node's ranks in one container, with /proc mounted"
        )
    locked, files = (
        resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE)
    )
    free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    for topic, is_ample, detail, fix in [
        (
            "/dev/shm",
            free >= LEAST_SHM,
            f"{readable_size(free)} free for MPI's windows",
            "enlarge it, as with --shm-size=8g",
        ),
        (
            "Locked memory",
            locked < 0 or not os.path.exists("/dev/infiniband"),
            "unlimited" if locked < 0 else readable_size(locked),
            "ulimit -l unlimited, which InfiniBand needs",
        ),
        ("Open files", files >= LEAST_FILES, f"at most {files:,}", "ulimit -n 4096"),
    ]:
        yield Finding(topic, "ok", detail) if is_ample else Finding(topic, "warning", detail, fix)


def examine() -> int:
    """Prints the findings, and returns the exit status."""
    findings = []
    try:
        gpus = _ask("gpus")
    except RuntimeError as error:
        gpus, findings = [], [Finding("torch", "FAULT", str(error), "reinstall torch")]
    findings += [*_check_mpi(bool(gpus)), *_check_gpus(gpus), *_check_limits()]
    has_faults = any(finding.state == "FAULT" for finding in findings)
    if has_faults or not launch.task():
        for topic, state, detail, fix in findings:
            print(f"{state:8}{topic:15}{detail}" + f"\n{'':23}Fix: {fix}" * bool(fix))
    return int(has_faults)


if __name__ == "__main__":
    questions: dict[str, Any] = {"mpi": _mpi, "gpus": _gpus, "gather": _gather, "ipc": _ipc, "open": _open}
    os.write(1, f"{_ANSWER}{json.dumps(questions[sys.argv[1]](*sys.argv[2:]))}\n".encode())
