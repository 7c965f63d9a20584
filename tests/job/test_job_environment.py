"""Read-only and full file systems, and low limits: a job runs, or exits with one message."""

import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from job_harness import LAUNCH, need, need_mpich, on, save

import conduit_hpc
from conduit_hpc import caches

KERNEL = """
from conduit_hpc.memory.native import kernel
print(kernel("int64()")(lambda: 7)())
"""


@pytest.fixture
def launch_with_mounts(launch):
    """Run the shell commands in `setup`, and then `command`, in a mount namespace of their own."""
    need(os.geteuid() == 0 and not subprocess.run(["unshare", "--mount", "true"]).returncode, "namespaces")
    return lambda setup, command, **options: launch(
        ["unshare", "--mount", "bash", "-ec", f'{setup}\nexec "$@"', "-", *command], cold=True, **options
    )


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


def sample_wide_rows(plane):
    table = plane.table("replay")
    table.extend({"value": np.arange(64)[:, None].repeat(4000, 1)})
    table.flush()
    batches = [table.sample()["value"] for _ in range(8)]
    assert all((batch == batch[:, :1]).all() for batch in batches)
    save(plane, "values", sorted({value for batch in batches for value in batch[:, 0].tolist()}))


@pytest.fixture
def job_path(job_file):
    table = {"capacity": 64, "batch_size": 256, "fields": {"value": {"dtype": "int64", "shape": [4000]}}}
    return job_file(learner=sample_wide_rows, owners=2, tables={"replay": table})


@pytest.mark.parametrize(
    "setup",
    ["mount --bind -o ro $SOURCE $SOURCE", "mount -t tmpfs -o size=4k tmpfs $SOURCE/__pycache__"],
    ids=["read-only", "full"],
)
def test_kernels_are_cached_privately_when_the_install_is_not_writable(launch_with_mounts, tmp_path, setup):
    source = tmp_path / "source"
    for directory in (source / "conduit_hpc/memory", source / "__pycache__", tmp_path / "temporary"):
        directory.mkdir(parents=True)
    for name in ("caches.py", "compiling.py", "memory/native.py"):
        shutil.copy(Path(conduit_hpc.__file__).parent / name, source / "conduit_hpc" / name)
    (source / "conduit_hpc/__init__.py").touch()
    (source / "caller.py").write_text(KERNEL)
    environment = {"SOURCE": str(source), "HOME": str(source), "TMPDIR": str(tmp_path / "temporary")}
    command = ["env", "-u", "NUMBA_CACHE_DIR", "-u", "XDG_CACHE_HOME", sys.executable, source / "caller.py"]
    first, second = (launch_with_mounts(setup, command, env=environment).succeed() for _ in range(2))
    assert first.text.count("Compiling") == 1 and first.text.endswith("7\n") and second.text.endswith("7\n")
    assert "ro" not in setup or "Compiling" not in second.text
    (cache_directory,) = (tmp_path / "temporary").iterdir()
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700 and list(cache_directory.rglob("*.nbc"))


def test_a_directory_that_others_can_write_is_no_cache(temporary_directory):
    root = caches.make_private_directory("numba").parent
    root.chmod(0o777)
    assert caches.make_private_directory("numba") is None
    root.chmod(0o700)
    root.symlink_to(root.rename(temporary_directory / "elsewhere"))
    assert caches.make_private_directory("numba") is None


def test_other_caches_move_only_if_they_are_not_writable(temporary_directory, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(temporary_directory)})
    for home, expected_count in [(temporary_directory, 0), (os.devnull, 2)]:
        os.environ["HOME"] = str(home)
        caches.configure_cupy_cache.__wrapped__()
        caches.configure_matplotlib_cache()
        directories = [
            Path(os.environ[name]) for name in os.environ.keys() & {"CUPY_CACHE_DIR", "MPLCONFIGDIR"}
        ]
        assert len(directories) == expected_count
        assert all(
            directory.is_dir() and temporary_directory in directory.parents for directory in directories
        )


def test_a_read_only_output_is_rejected(launch_with_mounts, job_path):
    job = launch_with_mounts("mkdir output; mount -t tmpfs -o ro tmpfs output", [*LAUNCH, job_path])
    assert job.refusal() == "output: cannot write to 'output': Read-only file system"


@pytest.mark.parametrize("uses_mpiexec", [False, True])
def test_a_tiny_dev_shm_is_named(launch_with_mounts, job_path, uses_mpiexec):
    command = [*on(3), *LAUNCH, job_path] if uses_mpiexec else [*LAUNCH, job_path]
    job = launch_with_mounts("mount -t tmpfs -o size=1m tmpfs /dev/shm", command)
    assert job.refusal().startswith("/dev/shm has 1.0 MiB free")


def test_a_job_whose_windows_exceed_dev_shm_runs(launch_with_mounts, job_path):
    need_mpich()
    job = launch_with_mounts("mount -t tmpfs -o size=5m tmpfs /dev/shm", [*LAUNCH, job_path])
    assert job.succeed().wait_for("values.learner0") == [list(range(64))]


def test_too_few_descriptors_are_named(launch, job_path):
    job = launch(["bash", "-c", 'ulimit -n 40; exec "$@"', "-", *LAUNCH, job_path], cold=True)
    assert "ulimit -n" in job.refusal()
