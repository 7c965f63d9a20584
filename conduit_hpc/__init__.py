"""An experience data plane for distributed reinforcement learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conduit_hpc.connecting import connect as connect
    from conduit_hpc.integrations.gymnasium import Record as Record
    from conduit_hpc.launch import run as run
    from conduit_hpc.plane.client import Plane as Plane
    from conduit_hpc.serving import serve as serve
    from conduit_hpc.table.batch import Batch as Batch
    from conduit_hpc.table.rules import Epochs as Epochs
    from conduit_hpc.table.rules import Fifo as Fifo
    from conduit_hpc.table.rules import MinSize as MinSize
    from conduit_hpc.table.rules import Prioritized as Prioritized
    from conduit_hpc.table.rules import SamplesPerInsert as SamplesPerInsert
    from conduit_hpc.table.rules import Sequences as Sequences
    from conduit_hpc.table.rules import Transitions as Transitions
    from conduit_hpc.table.rules import Uniform as Uniform
    from conduit_hpc.table.table import Table as Table

# Names load on first use, so that the command line starts without torch.
_MODULES = {
    "Batch": "table.batch",
    "Plane": "plane.client",
    "Record": "integrations.gymnasium",
    "Table": "table.table",
    "connect": "connecting",
    "run": "launch",
    "serve": "serving",
    **dict.fromkeys(["Uniform", "Prioritized", "Fifo", "Epochs"], "table.rules"),
    **dict.fromkeys(["MinSize", "SamplesPerInsert", "Transitions", "Sequences"], "table.rules"),
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
