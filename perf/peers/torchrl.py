"""TorchRL's ReplayBuffer over tensor storage. TensorDictReplayBuffer does the same work and more."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence
from torchrl.data import (
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
)
from torchrl.data.replay_buffers import samplers

from perf.buffer import Buffer, Setup
from perf.workloads import ALPHA, BETA, EPISODE, EPS, LENGTH, RAGGED, Rows, cut, unstack


class TorchRL(Buffer):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        trees = {} if setup.device == "cpu" or samplers.CudaSumSegmentTreeFp32 else {"device": "cpu"}
        sampler = (
            PrioritizedSampler(self.capacity, ALPHA, BETA, EPS, **trees)
            if setup.prioritized
            else RandomSampler()
        )
        self.buffer = ReplayBuffer(
            storage=LazyTensorStorage(self.capacity, device=setup.device),
            sampler=sampler,
            batch_size=self.batch,
            prefetch=2 if setup.prefetch else None,
        )

    def convert_array(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, device=self.setup.device)

    def convert_rows(self, rows: Rows) -> TensorDict:
        return TensorDict(super().convert_rows(rows), [len(next(iter(rows.values())))], self.setup.device)

    def convert_row(self, row: Rows) -> TensorDict:
        return TensorDict(super().convert_rows(row), [], self.setup.device)

    def add(self, row: TensorDict) -> None:
        self.buffer.add(row)

    def extend(self, rows: TensorDict) -> None:
        self.buffer.extend(rows)

    def sample(self) -> Any:
        return self.buffer.sample()

    def sample_and_update(self, priorities: torch.Tensor) -> Any:
        batch, info = self.buffer.sample(return_info=True)
        weights = info["priority_weight"]
        self.buffer.update_priority(info["index"], priorities)
        return batch, weights


class Epochs(TorchRL):
    def __init__(self, setup: Setup) -> None:
        Buffer.__init__(self, setup)
        storage = LazyTensorStorage(self.capacity)
        self.buffer = ReplayBuffer(
            storage=storage, sampler=SamplerWithoutReplacement(), batch_size=self.batch
        )


def _collate(rows: list[dict[str, torch.Tensor]]) -> Any:
    batch = {name: torch.stack([row[name] for row in rows]) for name in rows[0] if name != RAGGED}
    tokens = [row[RAGGED] for row in rows]
    return batch, pad_sequence(tokens, batch_first=True), torch.tensor([its.shape[0] for its in tokens])


class Ragged(TorchRL):
    """A list of plain dicts. It would keep the caller's own tensors, so writes copy them, as ours do."""

    def __init__(self, setup: Setup) -> None:
        Buffer.__init__(self, setup)
        self.buffer = ReplayBuffer(
            storage=ListStorage(self.capacity), collate_fn=_collate, batch_size=self.batch
        )

    def convert_rows(self, rows: Rows) -> Any:
        return [Buffer.convert_rows(self, row) for row in unstack(rows | {RAGGED: cut(rows[RAGGED])})]

    def convert_row(self, row: Rows) -> Any:
        return Buffer.convert_rows(self, row | {RAGGED: cut(row[RAGGED][None])[0]})

    def add(self, row: Any) -> None:
        self.buffer.add({name: value.clone() for name, value in row.items()})

    def extend(self, rows: Any) -> None:
        self.buffer.extend([{name: value.clone() for name, value in row.items()} for row in rows])


class Episodes(TorchRL):
    """Whole episodes, with their bounds cached. A slice has one observation fewer than ours."""

    def __init__(self, setup: Setup) -> None:
        Buffer.__init__(self, setup)
        self.buffer = ReplayBuffer(
            storage=LazyTensorStorage(self.capacity, device=setup.device),
            sampler=SliceSampler(slice_len=LENGTH, end_key="done", truncated_key=None, cache_values=True),
            batch_size=self.batch * LENGTH,
        )

    def fill(self) -> None:
        done = np.arange(1, EPISODE + 1)[:, None] == EPISODE
        episode = self.convert_rows(self.workload.rows(EPISODE) | {"done": done})
        for _ in range(0, self.capacity, EPISODE):
            self.buffer.extend(episode)
