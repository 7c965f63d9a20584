"""What is stored: the same seeded rows for every contender."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

BATCH = 256  # rows in a sample
BLOCK = 64  # rows in an extend
N_STEP, GAMMA, FRAMES, LENGTH = 3, 0.99, 4, 16  # of transitions, and of sequences
ENVS, EPISODE = 8, 500  # environments that write at once, and the steps of their episodes
ALPHA, BETA, EPS = 0.6, 0.4, 1e-6
RAGGED = "tokens"  # a field that is cut to random lengths

Rows = dict[str, np.ndarray]
Field = tuple[tuple[int, ...], str]  # shape and dtype


@dataclass(frozen=True)
class Workload:
    name: str
    capacity: int
    fields: dict[str, Field]
    step_seconds: float = 0.01  # a learner's step
    batch: int = BATCH
    block: int = BLOCK
    tensors: bool = False  # whether we are given torch's, and not NumPy's

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in self.fields.values())

    @property
    def spec(self) -> dict[str, dict[str, Any]]:
        """The fields as a job file gives them."""
        return {name: {"shape": list(shape), "dtype": dtype} for name, (shape, dtype) in self.fields.items()}

    @property
    def table(self) -> dict[str, Any]:
        """A job's uniform table of it."""
        sizes = {"capacity": self.capacity, "batch_size": self.batch}
        return sizes | {"limiter": {"kind": "min_size", "n": self.batch}, "fields": self.spec}

    def rows(self, count: int, seed: int = 0) -> Rows:
        rng = np.random.default_rng(seed)
        return {name: _random(rng, (count, *shape), dtype) for name, (shape, dtype) in self.fields.items()}


def unstack(rows: Rows) -> list[Rows]:
    return [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]


def cut(column: np.ndarray) -> list[np.ndarray]:
    lengths = np.random.default_rng(0).integers(1, column.shape[1] + 1, len(column))
    return [row[:length] for row, length in zip(column, lengths, strict=True)]


def _random(rng: np.random.Generator, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    if np.dtype(dtype).kind == "f":
        return rng.random(shape, np.float32).astype(dtype, copy=False)
    return rng.integers(2 if dtype == "bool" else 128, size=shape, dtype=dtype)


def transition(*shape: int, dtype: str = "float32") -> dict[str, Field]:
    return {
        "obs": (shape, dtype),
        "next_obs": (shape, dtype),
        "action": ((4,), "float32"),
        "reward": ((), "float32"),
        "done": ((), "float32"),
    }


def step(*shape: int, dtype: str = "float32") -> dict[str, Field]:
    return {"obs": (shape, dtype), "action": ((4,), "float32"), "reward": ((), "float32")}


def _mixed(count: int) -> dict[str, Field]:
    shapes: list[tuple[int, ...]] = [(), (3,), (17,), (5, 7), (1,), (61,), (3, 3, 3)]
    dtypes = ["float32", "uint8", "int64", "bool", "float16", "int32", "float64", "int16"]
    return {f"field{i:02}": (shapes[i % len(shapes)], dtypes[i % len(dtypes)]) for i in range(count)}


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("small", 1_000_000, transition(4)),
        Workload("medium", 200_000, transition(376)),
        Workload("wide", 8_192, transition(20_000), step_seconds=0.04),
        Workload("atari", 16_384, transition(4, 84, 84, dtype="uint8")),
        Workload("mixed", 200_000, _mixed(20)),
        Workload("openx", 4_096, step(256, 320, 3, dtype="uint8") | {"instruction": ((512,), "float32")}),
        Workload("short-steps", 1_000_000, step(4)),
        Workload("long-steps", 100_000, step(376)),
        Workload("frames", 40_000, step(84, 84, dtype="uint8")),
    )
}
TARGETED = ("small", "medium", "wide")
ROWS = (*TARGETED, "atari", "mixed")
STEPS = ("short-steps", "long-steps", "frames")  # of episodes


def targets(small: float, medium: float, wide: float) -> dict[str, float]:
    return dict(zip(TARGETED, (small, medium, wide), strict=True))
