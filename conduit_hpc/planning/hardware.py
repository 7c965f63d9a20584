"""Finds this node's structure through sysfs and NVML. It measures nothing, and opens no GPU."""

import importlib.util
import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from conduit_hpc.memory import HOST
from conduit_hpc.planning.fabric import Gpu, Link, Nic, NodeType, Numa, Rate
from conduit_hpc.planning.job import JobError

SYS = Path("/sys")
_XGMI = 11  # a type of link in AMD's driver
# Typical figures, which stand where nothing is measured. Only their order matters to a placement.
TYPICAL = {("host", "host"): 10e9, ("host", "gpu*"): 20e9, ("gpu*", "gpu*"): 600e9}


class Peers(NamedTuple):
    """Two ends with a direct link. Those of one `kind` are as fast as each other."""

    between: tuple[str, str]
    kind: str


class GpuFacts(NamedTuple):
    model: str
    total: int
    free: int
    links: Counter[str]  # the lanes to each other GPU's PCI id, or to "switch"


def _numa_of(device: Path, domains: list[int]) -> int:
    """Linux says -1 where it does not matter."""
    number = int(file.read_text()) if (file := device / "numa_node").exists() else -1
    return domains.index(number) if number in domains else 0


def _numa_domains() -> dict[int, Numa]:
    folders = {int(folder.name[4:]): folder for folder in SYS.glob("devices/system/node/node[0-9]*")}
    domains = {
        number: Numa(
            cores=(folder / "cpulist").read_text().strip(),
            memory=1024 * int((folder / "meminfo").read_text().split()[3]),
        )
        for number, folder in sorted(folders.items())
    }
    return domains or {0: Numa(cores=f"0-{(os.cpu_count() or 1) - 1}", memory=psutil.virtual_memory().total)}


def _nics(domains: list[int]) -> list[Nic]:
    """Those of the fastest kind that the node has."""
    for kind in ("cxi", "infiniband", "net"):
        if devices := sorted(SYS.glob(f"class/{kind}/*/device")):
            return [Nic(name=device.parent.name, numa=_numa_of(device, domains)) for device in devices][
                : None if kind != "net" else 1
            ]
    return [Nic(name="virtual")]


def _nvidia(ids: list[str]) -> Iterator[GpuFacts]:
    import pynvml as nvml

    nvml.nvmlInit()
    for pci in ids:
        handle, links = nvml.nvmlDeviceGetHandleByPciBusId(pci), Counter[str]()
        for lane in range(nvml.NVML_NVLINK_MAX_LINKS):
            with suppress(nvml.NVMLError):  # a lane that this GPU lacks
                if nvml.nvmlDeviceGetNvLinkState(handle, lane):
                    is_switch = (
                        nvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, lane)
                        == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH
                    )
                    links[
                        "switch"
                        if is_switch
                        else nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, lane).busId[-12:].lower()
                    ] += 1
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        yield GpuFacts(nvml.nvmlDeviceGetName(handle), memory.total, memory.free, links)


def _properties(folder: Path) -> dict[str, int]:
    """Those of a node or link in AMD's driver, which refuses to tell of GPUs outside the job's cgroup."""
    with suppress(PermissionError):
        words = (folder / "properties").read_text().split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))
    return {}


def _amd(ids: list[str]) -> Iterator[GpuFacts]:
    """Without amdsmi, which breaks `import torch` unless it is of the system's ROCm release."""
    nodes, pcis = SYS / "class/kfd/kfd/topology/nodes", dict[int, str]()
    for folder in nodes.glob("[0-9]*"):
        if (node := _properties(folder)).get("simd_count"):
            bus, slot = divmod(node["location_id"], 256)
            pcis[int(folder.name)] = f"{node['domain']:04x}:{bus:02x}:{slot >> 3:02x}.{slot & 7}"
    links = {pci: Counter[str]() for pci in ids}
    for link in map(_properties, nodes.glob("*/io_links/*")):
        # The least bandwidth is that of one lane, or 0 by way of another GPU.
        if link.get("type") == _XGMI and link["min_bandwidth"]:
            source, target = (pcis.get(link[end], "") for end in ("node_from", "node_to"))
            if source in links and target in links:
                links[source][target] = link["max_bandwidth"] // link["min_bandwidth"]
    for index, pci in enumerate(ids):
        gpu, file = torch.cuda.get_device_properties(index), SYS / f"bus/pci/devices/{pci}/mem_info_vram_used"
        used = int(file.read_text()) if file.exists() else 0
        yield GpuFacts(gpu.name, gpu.total_memory, gpu.total_memory - used, links[pci])


def _gpus() -> dict[str, GpuFacts]:
    """By PCI id, in torch's order."""
    if not (count := torch.cuda.device_count()):
        return {}
    if not all(map(importlib.util.find_spec, ["cupy"] if torch.version.hip else ["cupy", "pynvml"])):
        raise JobError(
            "a job on GPUs needs CuPy, and on NVIDIA's nvidia-ml-py: install conduit_hpc's cuda12, "
            "cuda13 or rocm7 extra, or set learners.device=cpu"
        )
    from cupy.cuda import runtime

    ids = [runtime.deviceGetPCIBusId(index).lower() for index in range(count)]
    return dict(zip(ids, (_amd if torch.version.hip else _nvidia)(ids), strict=True))


class Hardware:
    def __init__(self, with_gpus: bool = True) -> None:
        domains, facts = _numa_domains(), _gpus() if with_gpus else {}
        nics, ids = _nics(list(domains)), list(facts)
        gpus: list[Gpu] = []
        for pci, gpu in facts.items():
            numa = _numa_of(SYS / "bus/pci/devices" / pci, list(domains))
            near = [index for index, nic in enumerate(nics) if nic.numa == numa] or list(range(len(nics)))
            nic = min(near, key=lambda nic: sum(other.nic == nic for other in gpus))
            gpus.append(Gpu(model=gpu.model, memory=gpu.total, numa=numa, nic=nic, pci=pci))
        self.free_gpu_memory = tuple(gpu.free for gpu in facts.values())
        self.peers = [
            Peers((f"gpu{index}", other if other == "switch" else f"gpu{ids.index(other)}"), f"{lanes} lanes")
            for index, gpu in enumerate(facts.values())
            for other, lanes in gpu.links.items()
            if len(ids) > 1 and (other == "switch" or other in ids[index + 1 :])
        ] or [Peers((f"gpu{index}", "switch"), "PCIe") for index in range(len(ids) if len(ids) > 1 else 0)]
        links = [
            Link(between=ends, paths={"gather": Rate(bandwidth=rate)})
            for ends, rate in TYPICAL.items()
            if gpus or "gpu*" not in ends
        ]
        host = socket.gethostname()
        self.node = NodeType(
            name=host,
            hosts=[host],
            memory=HOST.available(),
            numa=list(domains.values()),
            gpus=gpus,
            nics=nics,
            links=links,
        )
