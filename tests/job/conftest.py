import itertools
import os
import shutil
import subprocess

import pytest
from job_harness import HERE, TCP, Launch, need, need_mpich, write_job


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group(name): tests that share a launch")


@pytest.fixture
def launch(tmp_path):
    """`Launch`, each in a new folder. What is still running when the test ends is killed."""
    launches, numbers = [], itertools.count()

    def start(command, **options):
        launches.append(Launch(command, tmp_path / f"launch{next(numbers)}", **options))
        return launches[-1]

    yield start
    for started in launches:
        started.kill()


@pytest.fixture
def on_slurm(launch):
    """Runs a command on a cluster of its own."""
    programs, path = (
        ["slurmctld", "slurmd", "srun", "munged", "ip", "unshare"],
        os.environ["PATH"] + ":/usr/sbin",
    )
    need(os.geteuid() == 0 and all(shutil.which(name, path=path) for name in programs), "root and Slurm")
    need(not subprocess.run(["unshare", "--net", "--mount", "true"]).returncode, "namespaces")
    need_mpich()
    cluster, env = ["bash", HERE / "slurm_cluster.sh"], TCP | {"GLOO_SOCKET_IFNAME": "eth0", "PATH": path}
    return lambda *command: launch([*cluster, *command], env=env, cold=True)


@pytest.fixture
def job_file(tmp_path, device):
    """`write_job`, for the device under test."""
    return lambda **settings: write_job(tmp_path, device, **settings)
