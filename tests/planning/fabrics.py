"""Invented nodes."""

from conduit_hpc.planning.fabric import Node, NodeType

GIB = 1 << 30


def link(source, target, **bandwidths):
    return {
        "between": [source, target],
        "paths": {path: {"bandwidth": rate} for path, rate in bandwidths.items()},
    }


def node_type(name="plain", gpus=0, *links):
    """Later links take the place of the usual ones."""
    usual = [link("host", "host", gather=10e9, rma=5e9), link("nic*", "network", rma=2e9)]
    usual += [link("host", "gpu*", gather=20e9), link("gpu*", "gpu*", gather=600e9)]
    parts = {"numa": [{"cores": "0-7", "memory": "64GiB"}], "nics": [{"name": "eth0"}]}
    gpu = {"model": "invented", "memory": "16GiB"}
    return NodeType(name=name, memory="64GiB", gpus=[gpu] * gpus, links=usual + list(links), **parts)


def nodes_of(kinds, ranks, host_memory=None, gpu_memory=None):
    """`ranks` has a count for each node. They are numbered round the nodes, as `srun -m cyclic` does."""
    order = [n for turn in range(max(ranks)) for n, count in enumerate(ranks) if turn < count]
    return [
        Node(
            f"node{n}",
            kind,
            tuple(rank for rank, at in enumerate(order) if at == n),
            int(host_memory[n]) if host_memory else 64 * GIB,
            tuple(gpu_memory or (gpu.memory for gpu in kind.gpus)),
        )
        for n, kind in enumerate(kinds)
    ]
