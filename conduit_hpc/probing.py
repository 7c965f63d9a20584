"""`conduit probe`. Each rank runs this module as a child, so that a path which crashes MPI ends only that.

The map is saved before each path is tried, with that path marked as unusable.
"""

import os
import select
import subprocess
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from conduit_hpc import launch, local
from conduit_hpc.plane import signals
from conduit_hpc.planning.fabric import TRANSFERS, FabricMap
from conduit_hpc.planning.job import JobError

if TYPE_CHECKING:
    from conduit_hpc.plane.world import World

SECONDS = 0.3  # of each measurement
_RISKY, _DONE = b"r", b"d"  # what a child tells its parent
# Open MPI's launcher takes no word from us in place of a child's that has crashed.
_OPEN_MPI_LENIENCE = dict.fromkeys(
    ["OMPI_MCA_orte_allowed_exit_without_sync", "PRTE_MCA_prte_allowed_exit_without_sync"], "1"
)


def start(output: Path, patience: float) -> int:
    """The exit status. A path is given up after `patience` seconds."""
    if not os.access(output.parent, os.W_OK) or output.is_dir():
        raise JobError(f"cannot write the map to '{output}'")
    if not launch.is_a_rank():
        os.environ.update(_OPEN_MPI_LENIENCE)
        return local.run_command(2, ["-m", "conduit_hpc.cli", "probe", str(output), f"--timeout={patience}"])
    signals.die_with_parent()
    reading, writing = os.pipe()
    os.set_inheritable(writing, True)
    command = [sys.executable, "-m", __name__, str(output), str(writing)]
    child = subprocess.Popen(command, close_fds=False)  # It takes over this rank's line to the launcher.
    os.close(writing)
    last = b""
    while select.select([reading], [], [], patience if last else None)[0] and (news := os.read(reading, 1)):
        last = news
    if last == _RISKY:
        child.kill()
        child.wait()
        _sign_off()
        print(f"conduit: a path crashed or hung, and {output} marks it as unusable", file=sys.stderr)
        return 0
    return child.wait()


def _sign_off() -> None:
    """MPICH's launcher ends the other ranks, and fails, if one leaves without this word."""
    if "PMI_FD" in os.environ:
        line = int(os.environ["PMI_FD"])
        os.write(line, b"cmd=finalize\n")
        select.select([line], [], [], 1)


def _save(fabric: FabricMap, output: Path) -> None:
    content = fabric.model_dump(mode="json", exclude_defaults=True)
    partial = output.with_name(f".{output.name}.part")
    partial.write_text(yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=110))
    partial.replace(output)


def _probe(output: Path, parent: int) -> int:
    signals.die_with_parent()
    world = launch.enter_world()
    try:
        _measure(world, output, parent)
    except JobError:
        if world.rank:
            return launch.REFUSED
        raise
    except Exception:
        traceback.print_exc()
        os._exit(1)  # as a crash does. MPI's finalisation would wait for the ranks that wait for this one.
    return 0


def _measure(world: "World", output: Path, parent: int) -> None:
    from conduit_hpc.plane.join import load_kernels

    load_kernels(world)

    from conduit_hpc.planning.hardware import Hardware
    from conduit_hpc.planning.probe import Probe

    hardware = world.node.bcast(world.together(lambda: Hardware() if world.node.rank == 0 else None))
    probe = Probe(world.comm, world.node, hardware, SECONDS)
    paths = [path for path in TRANSFERS if probe.all_have_gpus or not path.startswith("device")]
    probe.time_gathers()
    probe.time_transfers(paths[0])  # Every MPI can do this much.
    for path in paths[1:]:
        probe.rule_out(path, "not tried, since an earlier path crashed or hung")

    def save(news: bytes) -> FabricMap:
        fabric = probe.map()
        world.on_one(0, lambda: _save(fabric, output))
        os.write(parent, news)
        return fabric

    for path in paths[1:]:
        probe.rule_out(path, "the self-test crashed or hung")
        save(_RISKY)
        probe.time_transfers(path)
    fabric = save(_DONE)
    if world.rank == 0:
        hosts = sum(len(kind.hosts) for kind in fabric.node_types)
        print(
            f"conduit: wrote {output}; nodes: {hosts}, types of node: {len(fabric.node_types)}",
            file=sys.stderr,
        )


if __name__ == "__main__":
    from conduit_hpc.cli import reporting

    sys.exit(reporting(lambda: _probe(Path(sys.argv[1]), int(sys.argv[2]))))
