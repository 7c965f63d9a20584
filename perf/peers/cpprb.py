"""cpprb's ReplayBuffer and PrioritizedReplayBuffer."""

from typing import Any

import cpprb
import numpy as np

from perf.buffer import Buffer, Setup
from perf.workloads import ALPHA, BETA, EPISODE, EPS, FRAMES, GAMMA, N_STEP, Rows


class Cpprb(Buffer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        fields = {
            name: {"shape": shape or 1, "dtype": np.dtype(dtype)}
            for name, (shape, dtype) in self.workload.fields.items()
        }
        if setup.prioritized:
            self.buffer = cpprb.PrioritizedReplayBuffer(self.capacity, fields, alpha=ALPHA, eps=EPS)
        else:
            self.buffer = cpprb.ReplayBuffer(self.capacity, fields)

    def extend(self, rows: Rows) -> None:
        self.buffer.add(**rows)

    add = extend

    def sample(self) -> Any:
        return self.buffer.sample(self.batch)

    def sample_and_update(self, priorities: np.ndarray) -> Any:
        batch = self.buffer.sample(self.batch, beta=BETA)
        weights = batch["weights"]
        self.buffer.update_priorities(batch["indexes"], priorities)
        return batch, weights


class Episodes(Cpprb):
    """Whole stacks and returns summed as they are written: eight times the memory, but its fastest."""

    def __init__(self, setup: Setup) -> None:
        Buffer.__init__(self, setup)
        shape, dtype = self.workload.fields["obs"]
        stack = {"shape": (FRAMES, *shape), "dtype": np.dtype(dtype)}
        fields = {"obs": stack, "next_obs": stack, "action": {"shape": 4}, "reward": {}, "done": {}}
        n_step = {"size": N_STEP, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
        self.buffer = cpprb.ReplayBuffer(self.capacity, fields, Nstep=n_step)

    def fill(self) -> None:
        steps = self.workload.rows(EPISODE)
        stacks = steps["obs"][:, None].repeat(FRAMES, 1)
        for _ in range(0, self.capacity, EPISODE):
            self.buffer.add(**steps | {"obs": stacks}, next_obs=stacks, done=np.zeros(EPISODE))
            self.buffer.on_episode_end()
