"""RLlib's episode buffers, as its DQN uses them. They need no Ray cluster, and none is started."""

from itertools import count
from typing import Any

import numpy as np
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer

from perf.buffer import Buffer, Setup, UnsupportedError
from perf.workloads import ALPHA, BETA, Rows


class RLlib(Buffer):
    max_rows = 20_000

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if "obs" not in self.workload.fields:
            raise UnsupportedError
        if setup.prioritized:
            self.buffer = PrioritizedEpisodeReplayBuffer(self.capacity, alpha=ALPHA)
        else:
            self.buffer = EpisodeReplayBuffer(self.capacity)
        self.episode_ids = map(str, count())

    def convert_rows(self, rows: Rows) -> SingleAgentEpisode:
        episode = SingleAgentEpisode(
            observations=[*rows["obs"], rows["next_obs"][-1]],
            actions=[*rows["action"]],
            rewards=[*rows["reward"]],
            terminated=True,
            len_lookback_buffer=0,
        )
        return episode.to_numpy()

    def convert_row(self, row: Rows) -> Any:
        raise UnsupportedError  # it takes episodes, not rows

    def extend(self, rows: SingleAgentEpisode) -> None:
        rows.id_ = next(self.episode_ids)  # a known id would continue the stored episode
        self.buffer.add(rows)

    def sample(self) -> Any:
        return self.buffer.sample(self.batch, batch_length_T=None, n_step=1, beta=BETA, sample_episodes=True)

    def sample_and_update(self, priorities: np.ndarray) -> Any:
        episodes = self.sample()
        weights = [episode.get_extra_model_outputs("weights", -1) for episode in episodes]
        self.buffer.update_priorities(priorities)
        return episodes, weights
