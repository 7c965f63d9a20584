"""What is timed. Each operation takes a full buffer and the length of a turn."""

from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy as np

from perf.buffer import Buffer
from perf.timing import Timing, time_calls
from perf.workloads import unstack

INPUTS = 4  # distinct inputs that a turn cycles through
STEP_PRODUCTS = 10


def sample(buffer: Buffer, seconds: float) -> Timing:
    return time_calls(buffer.sample, seconds, finish=buffer.synchronize)


def prioritized(buffer: Buffer, seconds: float) -> Timing:
    priorities = 0.01 + np.random.default_rng(0).random((INPUTS, buffer.batch), np.float32)
    return time_calls(
        _cycle(buffer.sample_and_update, [*map(buffer.convert_array, priorities)]),
        seconds,
        finish=buffer.synchronize,
    )


def add(buffer: Buffer, seconds: float) -> Timing:
    rows = [buffer.convert_row(row) for row in unstack(buffer.workload.rows(INPUTS))]
    return time_calls(_cycle(buffer.add, rows), seconds, finish=buffer.flush)


def extend(buffer: Buffer, seconds: float) -> Timing:
    blocks = [
        buffer.convert_rows(buffer.workload.rows(buffer.workload.block, seed)) for seed in range(INPUTS)
    ]
    return time_calls(_cycle(buffer.extend, blocks), seconds, finish=buffer.flush)


def wait(buffer: Buffer, seconds: float) -> Timing:
    """The time spent asking for a batch, between learner steps that sleep as they would on a GPU."""
    return time_calls(buffer.sample, seconds, pause=buffer.workload.step_seconds)


def train(buffer: Buffer, seconds: float) -> Timing:
    return time_training(buffer.sample, seconds)


def time_training(sample: Callable[[], object], seconds: float) -> Timing:
    """A batch, then a step that keeps the whole GPU busy, and a wait for its end."""
    import torch

    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")

    def iterate() -> object:
        batch = sample()
        for _ in range(STEP_PRODUCTS):
            matrix @ matrix
        torch.cuda.current_stream().synchronize()
        return batch

    return time_calls(iterate, seconds)


def _cycle(call: Callable[[Any], object], inputs: list[Any]) -> Callable[[], object]:
    return map(call, cycle(inputs)).__next__  # adds no Python frame to calls of a few microseconds


OPERATIONS = {operation.__name__: operation for operation in (sample, prioritized, add, extend, wait, train)}
