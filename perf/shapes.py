"""The sweep's workloads: the corners of what we support, and shapes drawn at random between them."""

import math
from dataclasses import replace

import numpy as np

from perf.workloads import RAGGED, Field, Workload, step, transition

TABLE_BYTES, BATCH_BYTES = 400e6, 64e6  # at most, of a drawn shape
DTYPES = ["float32", "float32", "uint8", "int64", "bool", "float16", "int32", "float64"]


def _named(capacity: int, fields: dict[str, Field], batch: int, block: int, tensors: bool) -> Workload:
    size = Workload("", capacity, fields).row_bytes
    name = f"{capacity:.0e} x {size:,} B in {len(fields)}, {block:,} in, {batch:,} out{', torch' * tensors}"
    return Workload(name, capacity, fields, batch=batch, block=block, tensors=tensors)


CORNERS = [
    _named(10**8, {"field": ((4,), "float32")}, 16_384, 4096, False),
    _named(400, {"field": ((1 << 20,), "uint8")}, 32, 8, True),
    _named(10**5, {f"field{n}": ((1,), "float32") for n in range(200)}, 64, 16, True),
    _named(10**4, transition(2), 1, 1, False),
]


def _between(random: np.random.Generator, least: float, most: float) -> int:
    """Each doubling is as likely as any other."""
    return round(math.exp(random.uniform(math.log(least), math.log(max(most, least)))))


def _fields(random: np.random.Generator, size: int) -> dict[str, Field]:
    if random.random() < 0.4:
        return transition(max(size // 8, 1))
    shares = random.dirichlet(np.full(_between(random, 1, min(size // 4, 200)), 0.3))
    dtypes = random.choice(DTYPES, len(shares)).tolist()
    lengths = [
        int(size * share) // np.dtype(dtype).itemsize for share, dtype in zip(shares, dtypes, strict=True)
    ]
    return {f"field{n}": ((lengths[n],) if lengths[n] else (), dtypes[n]) for n in range(len(shares))}


def listed(workload: Workload) -> Workload:
    """With a ragged field, for a peer that keeps a Python object for each field of each row."""
    capacity = min(workload.capacity, max(200_000 // len(workload.fields), workload.batch, workload.block))
    tokens = ((max(workload.row_bytes // 8, 2),), "int64")
    return replace(workload, capacity=capacity, fields=workload.fields | {RAGGED: tokens})


def drawn(count: int, seed: int, episodes: bool = False) -> list[Workload]:
    """A batch of episodes has many steps a row, so their steps and batches are smaller."""
    random, workloads = np.random.default_rng([seed, episodes]), []
    for _ in range(count):
        size = _between(random, 16, 1 << (13 if episodes else 20))
        fields, most = step(size // 4) if episodes else _fields(random, size), BATCH_BYTES / size
        batch = _between(random, 1, min(most / 16 if episodes else most, 16_384))
        block = _between(random, 2, min(most, 4096))
        least, table = max(batch, block, 8000 * episodes), TABLE_BYTES / (8 if episodes else 1)
        capacity = _between(random, max(least, 100), min(table / size, 1e5 if episodes else 1e7))
        workloads.append(_named(capacity, fields, batch, block, not episodes and random.random() < 0.5))
    return workloads
