"""What the two kinds of algorithm share."""

from typing import Any

import conduit_hpc as conduit


class Steps:
    """A ticket, which stands for steps that are in the plane. RLlib counts it as it does an episode."""

    def __len__(self) -> int:
        raise NotImplementedError

    def env_steps(self) -> int:
        return len(self)

    agent_steps = env_steps


def recorded(buffer: Any) -> list[Any]:
    """One of a chunk's columns, step by step. The chunk's own getters take longer than all that we do."""
    return buffer.data[buffer.lookback :]


def plane_of(config: Any, role: str) -> conduit.Plane:
    if config.conduit_address is None:
        raise RuntimeError("no owners are running: build the algorithm with the config's own algo_class")
    return conduit.connect(config.conduit_address, role)
