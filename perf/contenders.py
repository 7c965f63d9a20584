"""Who is timed, and the environments that the peers are installed in."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from perf import ROOT

OURS, GUEST = "conduit", "connect"
OLDER_PYTHONS = {"cpprb": "python3.11", "reverb": "python3.11"}  # Neither builds on 3.14.
LOOPBACK_ONLY = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@dataclass(frozen=True)
class Contender:
    buffer: str  # module:class. The module may also have Episodes, Queue, Epochs and Ragged.
    environment: str | None = None  # a file in peers/requirements
    prefix: tuple[str, ...] = ()

    def python(self) -> list[str]:
        """The command for an interpreter that can import the contender, installing it if need be."""
        return [*self.prefix, str(_install(self.environment)) if self.environment else sys.executable]


CONTENDERS = {
    OURS: Contender("perf.ours:Conduit"),
    GUEST: Contender("perf.ours:Guest"),
    "cpprb": Contender("perf.peers.cpprb:Cpprb", "cpprb"),
    "sb3": Contender("perf.peers.sb3:StableBaselines", "torch"),
    "torchrl": Contender("perf.peers.torchrl:TorchRL", "torch"),
    "flashbax": Contender("perf.peers.flashbax:Flashbax", "flashbax"),
    # Reverb's server listens on every interface and has no setting against that.
    "reverb": Contender("perf.peers.reverb:Reverb", "reverb", LOOPBACK_ONLY),
    "rllib": Contender("perf.peers.rllib:RLlib", "torch"),
}


def _install(environment: str) -> Path:
    requirements = ROOT / "perf" / "peers" / "requirements" / f"{environment}.txt"
    venv = ROOT / ".peers" / environment
    python, installed = venv / "bin" / "python", venv / "requirements.txt"
    if not installed.exists() or installed.read_text() != requirements.read_text():
        print(f"Installing {requirements.name} into {venv}", file=sys.stderr)
        base = OLDER_PYTHONS.get(environment, sys.executable)
        subprocess.run([base, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", requirements], check=True)
        installed.write_text(requirements.read_text())
    return python
