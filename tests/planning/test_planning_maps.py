"""Fabric maps, the discovery of hardware, and `conduit plan`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from conduit_hpc import cli, config
from conduit_hpc.memory import HOST
from conduit_hpc.planning import hardware
from conduit_hpc.planning.job import JobError
from conduit_hpc.planning.probe import ring_phases

PERLMUTTER = config.find("perlmutter", folder="configs/fabrics").read_text()
VERSION_1 = Path(__file__).with_name("fabric_version_1.yaml")


def test_a_probed_map_of_version_1_still_opens():
    fabric = config.load_fabric(str(VERSION_1))
    rates = {host: kind.paths("nic0", "network")["rma"].bandwidth for host, kind in fabric.nodes(None)}
    assert list(rates) == ["node1", "node2", "node3"] and min(rates, key=rates.get) == "node2"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 1", "version: 2", "has version 2, and this release reads version 1"),
        ("bandwidth: 32e9", "bandwith: 32e9", r"unknown key .*bandwith' \(did you mean bandwidth"),
        ("bandwidth: 32e9", "bandwidth: 0", "links.2.paths.gather.bandwidth"),
        ("[gpu2, gpu3]", "[gpu2, gpu4]", "there is no gpu4"),
        ("[host, gpu*]", "[host, gpu1]", "between host and gpu0 needs the path 'gather'"),
        ("memory: 256GB", "memory: lots", "node_types.0.memory"),
        (PERLMUTTER, "", "mapping"),
    ],
)
def test_a_bad_map_is_refused_by_its_key(tmp_path, old, new, message):
    (path := tmp_path / "map.yaml").write_text(PERLMUTTER.replace(old, new))
    with pytest.raises(JobError, match=message):
        config.load_fabric(str(path))


def test_a_map_of_other_hardware_is_noticed_and_a_published_one_vouches_for_no_device_path():
    frontier, perlmutter = map(config.load_fabric, ["frontier", "perlmutter"])
    with pytest.raises(ValueError, match=r"other hardware: nid1 has 128 cores, 4 GPUs.* 8 GPUs"):
        frontier.type_of("nid1", perlmutter.node_types[0])
    assert list(perlmutter.type_of("nid1", perlmutter.node_types[0]).paths("nic0", "network")) == ["rma"]


@pytest.mark.parametrize("nodes", [2, 3, 4, 7])
def test_the_probe_has_every_node_send_and_receive_but_never_twice_at_once(nodes):
    phases = list(ring_phases(nodes))
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in phases)
    wanted = {(n, (n + step) % nodes) for n in range(nodes) for step in (1, -1)}
    assert {pair for pairs in phases for pair in pairs} == wanted


def test_structure_is_read_from_sysfs_and_the_vendors_library(tmp_path, monkeypatch):
    files = {"class/cxi/cxi0/device/numa_node": "2", "class/cxi/cxi1/device/numa_node": "0"}
    files |= {"class/net/eth0/device/numa_node": "-1", "bus/pci/devices/0000:c1:00.0/numa_node": "2"}
    for number, cores in [(0, "0-3,8"), (2, "4-7")]:
        folder = f"devices/system/node/node{number}"
        files |= {f"{folder}/cpulist": cores, f"{folder}/meminfo": f"Node {number} MemTotal: 1024 kB"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    ids = ["0000:c1:00.0", "0000:c6:00.0"]
    gpus = {
        pci: hardware.GpuFacts("GCD", 99, 90, {other: 4}) for pci, other in zip(ids, ids[::-1], strict=True)
    }
    monkeypatch.setattr(hardware, "SYS", tmp_path)
    monkeypatch.setattr(hardware, "_gpus", lambda: gpus)
    found = hardware.Hardware()
    assert [(domain.core_set, domain.memory) for domain in found.node.numa] == [
        ({0, 1, 2, 3, 8}, 1 << 20),
        ({4, 5, 6, 7}, 1 << 20),
    ]
    assert [(gpu.pci, gpu.numa, found.node.nics[gpu.nic].name) for gpu in found.node.gpus] == [
        (ids[0], 1, "cxi0"),
        (ids[1], 0, "cxi1"),
    ]
    assert found.peers == [(("gpu0", "gpu1"), "4 lanes")] and found.free_gpu_memory == (90, 90)


def test_slurms_limit_bounds_the_hosts_memory(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "5")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert HOST.available() == 20 << 20


def test_plan_prints_json_and_loads_no_mpi():
    arguments = [
        "plan",
        "dqn_cartpole",
        "--fabric",
        "lumi-g",
        "--nodes",
        "2",
        "--json",
        "learners={count: 16}",
    ]
    script = f"import sys; from conduit_hpc import cli; cli.main({arguments})"
    script += "; assert 'mpi4py.MPI' not in sys.modules"
    plan = json.loads(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    shards = [(shard["node"], shard["rows"]) for shard in plan["tables"]["replay"]["shards"]]
    assert (
        shards == [(n // 8, {"device": 6250, "host": 0}) for n in range(16)] and plan["predicted_seconds"] > 0
    )


def test_plan_explains_and_draws(tmp_path, capsys):
    arguments = ["plan", "ppo_synthetic_openx", "tables.rollouts.capacity=3e5", "--fabric", "frontier"]
    assert cli.main([*arguments, "--plot", str(tmp_path / "node.svg")]) == 0
    assert "Bottleneck: gpu1 → gpu0, for owner 0 on frontier-0" in capsys.readouterr().out
    assert "rollouts: 22" in (tmp_path / "node.svg").read_text()
    assert cli.main([*arguments, "tables.rollouts.capacity=1e7"]) == 2
    assert "and so would 3 such nodes" in capsys.readouterr().err
