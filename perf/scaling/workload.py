"""The study's jobs. A learner's step is a sleep, and the table is filled before the clock starts."""

import json
import time
from typing import Any

import numpy as np

WIDTH = 40_000  # int32 in a row, so 160 kB
STEP, BATCH = 0.04, 256  # A step takes this long for so many rows.
SPREAD = 0.05  # of the shards' masses, which is what makes rows travel
QUEUED = 96  # rows that each actor sends through a queue
MODES = ("weak", "strong")


def priorities(count: int) -> Any:
    return np.random.default_rng(0).lognormal(0, SPREAD, count)


def job(mode: str, units: int, *, small: bool = False) -> dict[str, Any]:
    """A unit is a GPU's ranks: an owner, a learner and two actors. `small` is for a few CPU cores.

    In the mode `linked`, each learner draws from every shard, so that the links set the pace.
    """
    batch = 8 if small else BATCH if mode == "weak" else 32 * BATCH // units
    capacity = 64 * units if small else 8192 * (units if mode == "weak" else 32)
    fields = {"number": {"dtype": "int64"}}
    replay = {
        "capacity": capacity,
        "batch_size": batch,
        "sampler": {"kind": "prioritized", "alpha": 1, "eps": 0},
        "fields": fields | {"obs": {"shape": [WIDTH], "dtype": "int32"}},
        "limiter": {"kind": "min_size", "n": capacity},
    }
    step = 0 if mode == "linked" else STEP * (1 if small else batch / BATCH)
    return {
        "actors": {"count": 2 * units, "run": f"{__name__}:actor"},
        "learners": {"count": units, "run": f"{__name__}:learner", "independent": mode == "linked"},
        "owners": {"count": units},
        "placement": {"rows": "even"} if small else {},
        "tables": {
            "replay": replay,
            "queue": {"capacity": 64 * units, "batch_size": 16, "sampler": "fifo", "fields": fields},
        },
        "params": {"mode": mode, "step": step, "steps": 12 if small else 100, "repeats": 3 if small else 5},
    }


def actor(plane: Any) -> None:
    replay, priority = plane.table("replay"), priorities(plane.size // 2)[plane.rank // 2]
    share = replay.capacity // plane.size
    for first in range(plane.rank * share, (plane.rank + 1) * share, 32):
        numbers = np.arange(first, min(first + 32, (plane.rank + 1) * share))
        obs = np.repeat(numbers.astype(np.int32)[:, None], WIDTH, 1)
        replay.extend({"number": numbers, "obs": obs}, np.full(len(numbers), priority))
    plane.table("queue").extend({"number": plane.rank * QUEUED + np.arange(QUEUED)})


def learner(plane: Any) -> None:
    replay, params, comm = plane.table("replay"), plane.params, plane.comm
    queued = [number for batch in plane.table("queue") for number in batch["number"].tolist()]
    masses = priorities(plane.size)
    masses, drawn, turns = masses / masses.sum(), np.zeros(plane.size, np.int64), []
    for _ in range(params["repeats"] + 1):  # The first warms up.
        start, exposed = time.perf_counter(), 0.0
        for _ in range(params["steps"]):
            before = time.perf_counter()
            batch = replay.sample()
            exposed += (began := time.perf_counter()) - before
            units = (batch["number"] * plane.size // replay.capacity).cpu().numpy()
            assert (batch["obs"][:, ::4999] == batch["number"][:, None]).all(), "a row is torn"
            assert np.allclose(batch.probabilities.cpu(), masses[units] * plane.size / replay.capacity)
            np.add.at(drawn, units, 1)
            time.sleep(max(params["step"] - (time.perf_counter() - began), 0))
        turns.append([(time.perf_counter() - start) / params["steps"], exposed / params["steps"]])

    done = comm.Ibarrier()
    while not done.Test():  # Independent learners keep the links as busy until the last has finished.
        replay.sample() if params["mode"] == "linked" else time.sleep(0.01)
    parts = comm.gather((turns[1:], drawn, queued))
    if plane.rank == 0:
        _conclude(plane, masses, *zip(*parts, strict=True))


def _conclude(plane: Any, masses: Any, turns: Any, drawn: Any, queued: Any) -> None:
    from scipy import stats

    pooled, numbers = sum(drawn), sorted(number for its in queued for number in its)
    assert stats.chisquare(pooled, masses * pooled.sum()).pvalue > 1e-6, "the distribution is wrong"
    assert numbers == list(range(2 * plane.size * QUEUED)), "the queue has lost or repeated a row"
    assert len(plane.table("replay")) == plane.table("replay").capacity
    iteration, exposed = np.mean(turns, 0).T.tolist()
    result = {"mode": plane.params["mode"], "gpus": plane.size, "iteration": iteration, "exposed": exposed}
    (plane.output / "result.json").write_text(json.dumps(result))
