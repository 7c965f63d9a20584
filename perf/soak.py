"""A long run with wrap-arounds, saves, and clients that stall and die: `python -m perf.soak [minutes]`.

It fails at a lost, repeated or torn row, and if a process's memory or file descriptors grow.
"""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

import conduit_hpc as conduit
from perf.report import show, verdict

ACTORS, LIVES, WIDTH, EPISODE = 3, 1 << 16, 300, 23  # The first actor never dies.
SAVE_SECONDS, MOST_GROWTH = 10, 4 << 20
BATCHES, SAVES, STALLS, DEATHS = range(4)
ROW = {"number": {"dtype": "int64"}, "payload": {"shape": [WIDTH], "dtype": "int64"}}
TABLES = {
    "queue": {"sampler": "fifo", "fields": ROW | {"tail": {"shape": [7], "dtype": "int64", "ragged": True}}},
    "replay": {"sampler": "prioritized", "fields": ROW},
    "episodes": {
        "view": {"kind": "transitions", "n_step": 3},
        "fields": {"obs": ROW, "reward": {"dtype": "float32"}},
    },
}


class Shared(NamedTuple):
    """A row's number is `life << 32 | serial`, and a life is one process of an actor."""

    tables: Any  # the two addresses. A checkpoint cannot hold a keyed table.
    keyed: Any
    flushed: Any  # each life's rows that a flush has answered for
    taken: Any  # and those that the learner has had from the queue
    counts: Any


def _rows(numbers: np.ndarray) -> dict[str, np.ndarray]:
    return {"number": numbers, "payload": numbers[..., None] * np.arange(1, WIDTH + 1)}


def _whole(rows: Any) -> np.ndarray:
    numbers = rows["number"].numpy()
    assert np.array_equal(rows["payload"], _rows(numbers)["payload"]), "a torn row"
    return numbers


def _act(shared: Shared, seat: int, life: int) -> None:
    plane, keyed = (
        conduit.connect(shared.tables, "actor"),
        conduit.connect(shared.keyed, "actor").keyed("rows"),
    )
    queue, writer, serial = plane.table("queue"), plane.table("episodes").writer(), 0
    for turn in itertools.count():
        numbers = (life << 32) + serial + np.arange(random.randint(1, 40))
        queue.extend(_rows(numbers) | {"tail": [[number] * (number % 8) for number in numbers.tolist()]})
        plane.table("replay").extend(_rows(numbers))
        for number in numbers:
            ends = bool((number & 0xFFFFFFFF) % EPISODE == EPISODE - 1)
            writer.add({"obs": _rows(number), "reward": 1.0}, truncated=ends, final_obs=_rows(number + 1))
        serial += len(numbers)
        if turn % 20 == 0:
            queue.flush()
            shared.flushed[life] = serial
            plane.pull_weights({"weights": torch.empty(1000)})
            keyed.put([seat], {"cell": np.full((1, random.randint(1, 300_000)), serial)})
            with suppress(KeyError):  # Another actor may not have begun.
                assert len(keyed.get([random.randrange(ACTORS)], "cell")["cell"].unique()) == 1, "a torn cell"
        time.sleep(0.02)


def _learn(shared: Shared, lifetime: float) -> None:
    plane, began = conduit.connect(shared.tables), time.monotonic()
    saved, held = began, []
    while time.monotonic() - began < lifetime:
        batch = plane.table("queue").sample(timeout=60)
        for number, tail, length in zip(
            _whole(batch).tolist(), batch["tail"].tolist(), batch.lengths["tail"], strict=True
        ):
            assert tail[:length] == [number] * (number % 8), "a torn ragged row"
            assert number & 0xFFFFFFFF == shared.taken[number >> 32], "a lost or repeated row"
            shared.taken[number >> 32] += 1
        held = [*held[-random.randint(1, 40) :], batch := plane.table("replay").sample(timeout=60)]
        _whole(held[0])
        plane.table("replay").update_priorities(batch.ids, torch.rand(len(batch.ids)))
        batch = plane.table("episodes").sample(timeout=60)
        first = _whole(batch["obs"])
        steps = np.minimum(EPISODE - (first & 0xFFFFFFFF) % EPISODE, 3)
        assert np.array_equal(_whole(batch["next_obs"]), first + steps), "a window across episodes"
        shared.counts[BATCHES] += 1
        if shared.counts[BATCHES] % 50 == 0:
            plane.push_weights({"weights": torch.rand(1000)})
        if time.monotonic() - saved > SAVE_SECONDS:
            plane.checkpoint({"batches": shared.counts[BATCHES]})
            saved, shared.counts[SAVES] = time.monotonic(), shared.counts[SAVES] + 1
    os.kill(os.getpid(), signal.SIGKILL)  # between batches, since one that it was handed is its own to lose


def _usage(process: psutil.Process) -> tuple[int, int]:
    """Its private memory, and its file descriptors."""
    memory = process.memory_info()
    return memory.rss - memory.shared, process.num_fds()


def _torment(shared: Shared, seconds: float) -> Iterator[dict[str, tuple[int, int]]]:
    """Yields the usage of the processes that last. The learner does, from a quarter of the way on."""
    context, lives, end = (
        multiprocessing.get_context("forkserver"),
        itertools.count(),
        time.monotonic() + seconds,
    )
    context.set_forkserver_preload(["conduit_hpc.connecting"])

    def start(target: Any, *arguments: Any) -> Any:
        (process := context.Process(target=target, args=(shared, *arguments), daemon=True)).start()
        return process

    def lifetime() -> float:
        return random.uniform(0, seconds / 40) if end - time.monotonic() > 0.75 * seconds else float("inf")

    children = psutil.Process().children(recursive=True)
    owners = [
        its for its in children if "conduit_hpc.serving" in its.cmdline()[:4] and "python" in its.name()
    ]
    actors, learner = [start(_act, seat, next(lives)) for seat in range(ACTORS)], start(_learn, lifetime())
    while time.monotonic() < end:
        time.sleep(random.uniform(0, 2))
        assert all(actor.is_alive() for actor in actors) and learner.exitcode in (None, -signal.SIGKILL)
        if not learner.is_alive():
            learner, shared.counts[DEATHS] = start(_learn, lifetime()), shared.counts[DEATHS] + 1
        elif random.random() < 0.5:
            with suppress(ProcessLookupError):
                os.kill((victim := random.choice([*actors, learner])).pid, signal.SIGSTOP)
                time.sleep(random.uniform(0, 2))
                os.kill(victim.pid, signal.SIGCONT)
            shared.counts[STALLS] += 1
        else:
            actors[seat := random.randrange(1, ACTORS)].kill()
            actors[seat].join()
            actors[seat], shared.counts[DEATHS] = start(_act, seat, next(lives)), shared.counts[DEATHS] + 1
        if end - time.monotonic() < 0.7 * seconds and learner.is_alive():
            lasting = {f"owner {number}": owner for number, owner in enumerate(owners)}
            lasting |= {"actor": psutil.Process(actors[0].pid), "learner": psutil.Process(learner.pid)}
            yield {name: _usage(process) for name, process in lasting.items()}
    promised, deadline = np.array(shared.flushed), time.monotonic() + 60
    while (np.array(shared.taken) < promised).any():
        assert time.monotonic() < deadline and learner.is_alive(), "a flushed row never arrived"
        time.sleep(0.1)
    for process in [*actors, learner]:
        process.kill()


def soak(seconds: float) -> bool:
    with TemporaryDirectory() as folder:
        job = {
            "output": folder,
            "actors": {"count": ACTORS},
            "learners": {"device": "cpu"},
            "owners": {"count": 2},
        }
        tables = {name: {"capacity": 2000, "batch_size": 32, **its} for name, its in TABLES.items()}
        with (
            conduit.serve(job | {"tables": tables, "placement": {"rows": "even"}}) as address,
            conduit.serve(
                job | {"output": f"{folder}/keyed", "keyed": {"rows": {"memory": "64MiB"}}}
            ) as keyed,
        ):
            shared = Shared(address, keyed, *(multiprocessing.RawArray("q", LIVES) for _ in range(3)))
            samples = list(_torment(shared, seconds))
        _whole(conduit.Table.load(folder, "replay").sample(10_000))
    batches, saves, stalls, deaths = shared.counts[:4]
    print(
        f"{sum(shared.taken):,} rows, {batches:,} steps, {saves} saves, {stalls} stalls and {deaths} deaths"
    )
    rows, fifth = [], len(samples) // 5 + 1
    for name in samples[0]:
        (memory, files), (later_memory, later_files) = (
            map(median, zip(*(sample[name] for sample in part), strict=True))
            for part in (samples[:fifth], samples[-fifth:])
        )
        is_flat = later_memory - memory < MOST_GROWTH and later_files - files <= 2
        rows.append(
            [
                name,
                *(f"{its / 2**20:.1f}" for its in (memory, later_memory)),
                f"{files:g}",
                f"{later_files:g}",
                verdict(is_flat),
            ]
        )
    show("Medians early and late", ["", "MiB", "later", "descriptors", "later", "flat"], rows)
    return all(row[-1] == verdict(True) for row in rows)


if __name__ == "__main__":
    sys.exit(not soak(60 * float(sys.argv[1] if sys.argv[1:] else 30)))
