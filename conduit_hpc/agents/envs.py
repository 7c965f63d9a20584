"""Environments for the shipped job files, which name them as `conduit_hpc.agents.envs:Name-v0`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


def atari(game: str) -> gymnasium.Env:
    """Single grey frames of 84 by 84, four emulator frames apart, with sticky actions."""
    return gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(f"ale_py:ALE/{game}-v5", frameskip=1), noop_max=0
    )


class SyntheticOpenX(gymnasium.Env):
    """No robot and no real data: random images in the shapes of Open X-Embodiment's RT-1 set, 248 kB a step.

    The reward is highest when the action matches `state`.
    """

    action_space = spaces.Box(-1, 1, (7,))
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (256, 320, 3), np.uint8),
        instruction=spaces.Box(-1, 1, (512,)),
        state=spaces.Box(-1, 1, (7,)),
    )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self._obs = self.observation_space.sample()
        return self._obs, {}

    def step(self, action: Any) -> Any:
        reward = -float(np.square(action - self._obs["state"]).mean())
        state = self.np_random.uniform(-1, 1, 7).astype(np.float32)
        self._obs = self._obs | {"image": np.roll(self._obs["image"], 1, 0), "state": state}
        return self._obs, reward, False, False, {}


gymnasium.register("Atari-v0", f"{__name__}:atari")
gymnasium.register("SyntheticOpenX-v0", f"{__name__}:SyntheticOpenX", max_episode_steps=40)
