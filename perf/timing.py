"""The one timing loop."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

MIN_CALLS = 5


@dataclass(frozen=True)
class Timing:
    median_us: float
    mean_us: float
    calls: int


def time_calls(
    call: Callable[[], object],
    seconds: float,
    *,
    pause: float = 0.0,
    finish: Callable[[], object] = lambda: None,
) -> Timing:
    """Time `call` for about `seconds`, after a warm-up, sleeping for `pause` before each call.

    `finish` completes what the calls left pending; its time counts towards the mean.
    """
    call()  # may compile, which must not use up the warm-up
    _durations(call, seconds / 5, pause)
    finish()
    durations = _durations(call, seconds, pause)
    start = time.perf_counter_ns()
    finish()
    total = sum(durations) + time.perf_counter_ns() - start
    return Timing(statistics.median(durations) / 1e3, total / len(durations) / 1e3, len(durations))


Turn = Callable[[float], Timing]  # times something for about this many seconds


def alternate(turns: dict[str, Turn], repeats: int, seconds: float) -> dict[str, list[Timing]]:
    rounds = [{name: turn(seconds) for name, turn in turns.items()} for _ in range(repeats)]
    return {name: [timings[name] for timings in rounds] for name in turns}


def _durations(call: Callable[[], object], seconds: float, pause: float) -> list[int]:
    clock = time.perf_counter_ns
    durations: list[int] = []
    end = clock()
    deadline = end + int(seconds * 1e9)
    while end < deadline or len(durations) < MIN_CALLS:
        if pause:
            time.sleep(pause)
        start = clock()
        _held = call()  # as in a training loop, a batch lives until the next one has arrived
        end = clock()
        durations.append(end - start)
    return durations


def settle(limit: float = 2.0, tick: float = 0.02) -> None:
    """Wait until this process's threads stop spinning and prefetching, so that they slow nobody else."""
    for _ in range(int(limit / tick)):
        before = time.process_time()
        time.sleep(tick)
        if time.process_time() - before < tick / 10:
            return
