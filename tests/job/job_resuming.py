"""A job whose every start checks what the one before it saved, adds to it, and saves again."""

import itertools
import json
import signal
import time

import numpy as np
import pytest
import torch
from job_episodes import VIEWS
from job_harness import save
from job_suite import PROPORTIONAL, table
from table import offline
from table.episodes import Diary, Playwright, step_fields
from table.helpers import by_number, numbers_in, rows
from table.test_table_finishing import FIELDS, ragged_numbers, ragged_rows

from conduit_hpc import Transitions

VIEW = Transitions(2, 0.9, 3)
TABLES = {
    "replay": table(64, PROPORTIONAL, 256),
    "queue": table(12, "fifo", 4, fields=FIELDS),
    "episodes": table(400, PROPORTIONAL, 1024, view=VIEWS[VIEW], fields=step_fields(True)),
    "fresh": table(16, batch_size=64, max_staleness=2),
    "paced": table(999, limiter={"kind": "samples_per_insert", "ratio": 2, "min_size": 8, "tolerance": 400}),
    "rollouts": table(8, {"kind": "epochs", "n": 1}, 4, max_staleness=99),
    "shown": {"capacity": 200, "batch_size": 1024, "view": VIEWS[VIEW], "load": "data.hdf5"},
}


def state_of(start, rank):
    return {
        "start": start,
        "rank": rank // 2,
        "nested": {
            0: [torch.arange(3, dtype=torch.bfloat16), None, "é"],
            (1, "k"): (True, 2**100, float("inf"), b"\0"),
        },
        "arrays": [np.eye(2, dtype=np.uint16), np.float32(0.5), torch.empty(0, 2), torch.tensor(7)],
    }


def actor(plane):
    """It goes on from the last row that it wrote, and is kept waiting by a full queue."""
    written = plane.output / "written.actor0.json"
    number = json.loads(written.read_text()) if written.exists() else 0
    while plane.running:
        plane.table("queue").extend(ragged_rows(range(number, number + 5)))
        number += 5
    save(plane, "written", number)


def pooled(plane, values):
    return [value for part in plane.comm.allgather(list(values)) for value in part]


def census(plane, name, attribute):
    table = plane.table(name)
    table.flush()
    plane.comm.Barrier()
    table.flush()
    return dict(
        sorted(
            pooled(plane, (item for _ in range(12) for item in by_number(table.sample(), attribute).items()))
        )
    )


def windows(plane, name, diary):
    plane.table(name).flush()
    return sorted(set(pooled(plane, (n for _ in range(6) for n in diary.check(plane.table(name).sample())))))


def write_episodes(plane, start):
    """Returns the diary of this start and those before it."""
    diary, numbers, playwrights = Diary(VIEW), itertools.count(1), []
    for its in range(start + 1):
        writer = plane.table("episodes").writer(2) if (its, plane.rank) == (start, 0) else None
        playwrights.append(Playwright(diary, writer, 2, numbers, its, ragged=True, mean_length=25))
        for _ in range(45):
            playwrights[-1].step()
    return diary


def look(plane, diary):
    return {
        "ids": list(census(plane, "replay", "ids").items()),
        "probabilities": list(census(plane, "replay", "probabilities").items()),
        "windows": windows(plane, "episodes", diary),
        "fresh": list(census(plane, "fresh", "versions").items()),
        "sizes": [len(plane.table(name)) for name in ("replay", "episodes", "paced", "shown")],
    }


def check_restored(plane, start, weights):
    was, before = plane.restored["state"], plane.restored["seen"]
    assert repr(was) == repr(state_of(start - 1, plane.rank % plane.restored["learners"]))
    assert plane.pull_weights(weights) == 10 * start and weights["w"].tolist() == [start - 1]
    now = look(plane, write_episodes(Unwritten(), start - 1))
    assert [n for n, _ in now.pop("probabilities")] == [n for n, _ in before["probabilities"]]
    assert dict(census(plane, "replay", "probabilities")) == pytest.approx(dict(before["probabilities"]))
    assert now == {key: before[key] for key in now}

    ids, replay = dict(before["ids"]), plane.table("replay")
    if plane.rank == 0:  # Ids from before the restart still name their rows.
        replay.update_priorities(list(ids.values()), [n % 5 + 1 for n in ids])
    total = sum(n % 5 + 1 for n in ids)
    assert census(plane, "replay", "probabilities") == pytest.approx({n: (n % 5 + 1) / total for n in ids})
    if start > 1:
        generation = pooled(plane, (n for batch in plane.table("rollouts") for n in numbers_in(batch)))
        assert len(set(generation)) == 8
        save(plane, f"generation{start}", generation)


class Unwritten:
    rank = 1


def learner(plane):
    start, weights = plane.restored["state"]["start"] + 1 if plane.restored else 0, {}
    if start:
        check_restored(plane, start, weights)
    for _ in range(10):
        plane.push_weights({"w": torch.tensor([start])})
    if plane.rank == 0:
        numbers = np.arange(50 * start, 50 * start + 50)
        plane.table("replay").extend(rows(numbers), numbers % 3 + 1)
        plane.table("paced").extend(rows(range(8)))
        plane.table("rollouts").extend(rows(range(6 * start, 6 * start + 6)))
        for version in (10 * start + 5, 10 * start + 9):
            plane.table("fresh").add(rows(version), version=version)
    seen = look(plane, write_episodes(plane, start))
    assert seen["fresh"] == [(10 * start + 9,) * 2]
    shown = offline.diary_of(VIEW)
    assert windows(plane, "shown", shown) == sorted(shown.places)

    paced = 0
    with pytest.raises(TimeoutError):
        while True:
            paced += len(plane.table("paced").sample(timeout=1 if paced else 20)["number"])
    queued = [ragged_numbers(plane.table("queue").sample()) for _ in range(7)]
    time.sleep(0.3)  # The queue, the slots and the inbox fill.
    state = {"state": state_of(start, plane.rank), "seen": seen, "learners": plane.size}
    with pytest.raises(TypeError, match=r"state\.module is Linear"):
        plane.checkpoint({"module": torch.nn.Linear(1, 1)})
    plane.checkpoint(state)
    plane.comm.Barrier()
    signal.raise_signal(signal.SIGTERM if start % 2 else signal.SIGUSR1)
    while not plane.interrupted:
        time.sleep(0.01)
    plane.checkpoint(state)
    save(
        plane,
        f"start{start}",
        {"queued": queued, "paced": paced, "seed": plane.seed, "rows": [n for n, _ in seen["ids"]]},
    )
