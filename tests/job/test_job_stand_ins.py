"""What a job on GPUs relies on, against stand-ins for the driver, the libraries and Slurm."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from job_harness import need, on

from conduit_hpc import doctor, sbatch
from conduit_hpc.planning import hardware

FREEING = """
import weakref
from mpi4py import MPI
from conduit_hpc.memory import HOST
from conduit_hpc.transport.window import Window

window = Window.over(MPI.COMM_WORLD, HOST.allocate(1))
handle = window._window
if MPI.COMM_WORLD.rank == 0:
    weakref.finalize(window.block, lambda: print("unpinned", "before" if handle else "after"))
    weakref.finalize(window.block.owner, lambda: print("released", "before" if handle else "after"))
window.free()
"""
BREAK_GATHER = """
import sys
if "conduit_hpc.probing" in sys.orig_argv:
    from conduit_hpc.planning import stopwatch
    stopwatch.time_gather = lambda *_: 1 / 0
"""
KILLED_PROBE = """#!/bin/bash
if [[ ${*: -2:1} == probe ]]; then
    [[ $SAVES == False ]] || echo new >"${*: -1}"
    exit 137
fi
[[ $* != *conduit_hpc.launch* ]] || cp output/fabric.yaml launched
"""
CRAY_MPICH = """
#include <stdlib.h>
int MPIX_Query_cuda_support(void) { abort(); }
int MPIX_GPU_query_support(int kind, int* answer) { *answer = kind == 2; return 0; }
"""


def test_a_windows_memory_is_unpinned_before_mpi_frees_the_window_and_released_after(launch):
    job = launch([*on(2), sys.executable, "-c", FREEING]).succeed()
    assert "unpinned before\nreleased after\n" in job.text, job.text


def test_a_probe_that_fails_on_one_rank_ends_on_all(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BREAK_GATHER)
    command = [*on(2), sys.executable, "-m", "conduit_hpc.cli", "probe", "map.yaml"]
    job = launch(command, env={"PYTHONPATH": str(tmp_path)})
    assert job.wait() != 0 and "ZeroDivisionError" in job.text, job.text


@pytest.mark.parametrize("saves", [True, False])
def test_a_script_goes_on_after_a_killed_probe_only_with_a_new_map(tmp_path, monkeypatch, saves):
    monkeypatch.chdir(tmp_path)
    Path("srun").write_text(KILLED_PROBE)
    Path("srun").chmod(0o700)
    Path("output").mkdir()
    Path("output/fabric.yaml").write_text("of an earlier start's nodes")
    script = sbatch.render("dqn_cartpole", ["output=output"], "generic", 1, {})
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "1", "SLURM_CPUS_ON_NODE": "8", "SAVES": str(saves)}
    ran = subprocess.run(["bash", "-c", script], env=env | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert (ran.returncode == 0) == saves
    assert [file.read_text() for file in tmp_path.glob("launched")] == ["new\n"] * saves


def test_amds_gpus_and_their_direct_links_are_read_from_the_driver(tmp_path, monkeypatch):
    def write(folder, **properties):
        (folder := tmp_path / "class/kfd/kfd/topology/nodes" / folder).mkdir(parents=True)
        (folder / "properties").write_text("".join(f"{key} {value}\n" for key, value in properties.items()))

    write("0", simd_count=0, domain=0, location_id=0)
    for node, location in enumerate([0xC100, 0xC600, 0xC909, 0xCE00], 1):
        write(str(node), simd_count=440, domain=2, location_id=location)
    lane = 50_000
    for target, kind, lanes in [(0, 11, 1), (2, 11, 4), (3, 11, 0), (4, 11, 2)]:
        rates = {"min_bandwidth": lane * bool(lanes), "max_bandwidth": lane * lanes}
        write(f"1/io_links/{target}", type=kind, node_from=1, node_to=target, **rates)
    write("2/io_links/0", type=2, node_from=2, node_to=3, min_bandwidth=312, max_bandwidth=32_000)
    write("3/io_links/0", type=11, node_from=3, node_to=2, min_bandwidth=lane, max_bandwidth=lane)
    ids = ["0002:c1:00.0", "0002:c6:00.0", "0002:c9:01.1"]  # The job cannot see the fourth.
    (tmp_path / "bus/pci/devices" / ids[0]).mkdir(parents=True)
    (tmp_path / "bus/pci/devices" / ids[0] / "mem_info_vram_used").write_text("9\n")
    monkeypatch.setattr(hardware, "SYS", tmp_path)
    gpu = SimpleNamespace(name="GCD", total_memory=99)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert list(hardware._amd(ids)) == [
        ("GCD", 99, 90, {ids[1]: 4}),
        ("GCD", 99, 99, {}),
        ("GCD", 99, 99, {ids[1]: 1}),
    ]


def library(path, source):
    need(shutil.which("gcc"), "gcc")
    path.parent.mkdir(exist_ok=True)
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True)
    return str(path)


def test_the_doctor_asks_cray_mpich_about_hip_in_the_one_way_that_it_answers(tmp_path, monkeypatch):
    path = library(tmp_path / "libmpi_cray.so", CRAY_MPICH)
    monkeypatch.setattr(doctor, "_loaded", lambda _: [path])
    assert doctor._gpu_awareness() is True


@pytest.mark.host
@pytest.mark.parametrize("copies", [1, 2])
def test_the_doctor_warns_of_two_hip_runtimes(tmp_path, monkeypatch, copies):
    paths = [library(tmp_path / str(copy) / "libamdhip64.so", "int stand_in;") for copy in range(copies)]
    (tmp_path / "torch.py").write_text(f"import ctypes; ctypes.CDLL({paths[-1]!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("LD_PRELOAD", paths[0])
    findings = doctor._check_mpi(has_gpus=False)
    assert next(findings).state == "ok"
    assert (next(findings)[:2] == ("HIP runtime", "warning")) == (copies == 2)
