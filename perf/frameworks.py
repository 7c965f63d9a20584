"""Suite `frameworks`: the adapters for Stable-Baselines3 and TorchRL, against their own buffers."""

from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3.common import buffers
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from conduit_hpc.integrations import sb3, torchrl
from perf.contenders import OURS
from perf.options import Options
from perf.report import Comparison, Metric, show_comparisons
from perf.timing import alternate, time_calls
from perf.workloads import BATCH, TARGETED, Workload, transition

BYTES = 300e6  # Every buffer is full.


def _sb3_calls(kind: Any, workload: Workload, capacity: int) -> dict[str, Any]:
    buffer, row = (
        kind(capacity, *(Box(0, 1, *workload.fields[name]) for name in ("obs", "action")), "cpu"),
        workload.rows(1),
    )
    add = partial(
        buffer.add, row["obs"], row["next_obs"], row["action"], row["reward"], np.zeros(1, bool), [{}]
    )
    for _ in range(capacity):
        add()
    return {"SB3 add": add, "SB3 sample": partial(buffer.sample, workload.batch)}


def _torchrl_calls(buffer: Any, workload: Workload, capacity: int) -> dict[str, Any]:
    rows = TensorDict(
        {name: torch.from_numpy(column) for name, column in workload.rows(workload.block).items()},
        [workload.block],
    )
    many = rows[torch.arange(max(capacity // 50, 1)) % len(rows)]
    for _ in range(0, capacity, len(many)):
        buffer.extend(many)
    writes = {
        "TorchRL add": partial(buffer.add, rows[0]),
        "TorchRL extend": partial(buffer.extend, rows),
    }
    return writes | {"TorchRL sample": partial(buffer.sample, workload.batch)}


def compare(workload: Workload, options: Options) -> list[Comparison]:
    capacity, comparisons = min(int(BYTES / workload.row_bytes), 200_000, workload.capacity), []
    stock = TensorDictReplayBuffer(storage=LazyTensorStorage(capacity))
    pairs: list[Any] = [(_torchrl_calls, torchrl.ReplayBuffer(capacity), stock)]
    if workload.fields.keys() == transition().keys():
        pairs.append((_sb3_calls, sb3.ReplayBuffer, buffers.ReplayBuffer))
    for calls_of, ours, stock in pairs:
        calls = {OURS: calls_of(ours, workload, capacity), "stock": calls_of(stock, workload, capacity)}
        for label in calls[OURS]:
            turns = {name: partial(time_calls, its[label]) for name, its in calls.items()}
            timings = alternate(turns, options.repeats, options.seconds)
            comparisons.append(Metric(label, {workload.name: 1}).compare(workload.name, timings))
    return comparisons


def run(options: Options) -> dict[str, Any]:
    comparisons = [its for workload in options.pick_workloads(TARGETED) for its in compare(workload, options)]
    show_comparisons(f"Adapters: µs a call, batch {BATCH}", comparisons)
    return {"comparisons": comparisons}
