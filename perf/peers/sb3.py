"""Stable-Baselines3's ReplayBuffer: plain transitions, no priorities, a fixed number of rows a write."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from perf.buffer import Buffer, Setup, UnsupportedError
from perf.workloads import BLOCK, ENVS, EPISODE, FRAMES, GAMMA, N_STEP, Rows, transition, unstack


class StableBaselines(Buffer):
    max_rows = 1_000_000

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        fields = self.workload.fields
        if setup.prioritized or fields.keys() != transition().keys():
            raise UnsupportedError
        obs, action = (Box(0, 255, *fields[name]) for name in ("obs", "action"))
        self.buffer = ReplayBuffer(self.capacity, obs, action, "cpu", handle_timeout_termination=False)

    def convert_row(self, row: Rows) -> Any:
        # One step of a vector of one environment, and its infos.
        return *(row[name][np.newaxis] for name in ("obs", "next_obs", "action", "reward", "done")), [{}]

    def add(self, row: Any) -> None:
        self.buffer.add(*row)

    def sample(self) -> Any:
        return self.buffer.sample(self.batch)

    def fill(self) -> None:
        rows = [self.convert_row(row) for row in unstack(self.workload.rows(BLOCK))]
        for index in range(self.capacity):
            self.add(rows[index % BLOCK])


class Episodes(StableBaselines):
    """It stores whole stacks, before and after each step."""

    def __init__(self, setup: Setup) -> None:
        Buffer.__init__(self, setup)
        shape, dtype = self.workload.fields["obs"]
        obs, action = Box(0, 255, (FRAMES, *shape), dtype), Box(0, 1, (4,))
        self.buffer = NStepReplayBuffer(self.capacity, obs, action, "cpu", ENVS, n_steps=N_STEP, gamma=GAMMA)

    def fill(self) -> None:
        step = self.workload.rows(ENVS)
        stacks = step["obs"][:, None].repeat(FRAMES, 1)
        for count in range(1, self.capacity // ENVS + 1):
            done = np.full(ENVS, count % EPISODE == 0)
            self.buffer.add(stacks, stacks, step["action"], step["reward"], done, [{}] * ENVS)
