"""Where one rank's time goes. The rank writes it into shared memory, and its owner does all the reading."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np

from conduit_hpc.memory import native
from conduit_hpc.memory.base import Int64s
from conduit_hpc.memory.host import address_of
from conduit_hpc.memory.native import kernel
from conduit_hpc.memory.shared import SharedFile, Word

CALLS = ("sample", "write", "update", "flush", "pull", "push", "checkpoint")  # a client's exposed time
WAITS = ("batch", "room", "intake", "weights", "save", "owner")  # the parts of those in which it is blocked
WORK = ("deliver", "ingest", "weights relay", "save")  # an owner's
KINDS = (*CALLS, *(f"wait for {reason}" for reason in WAITS), *WORK)
SPANS = 1 << 18  # A trace keeps the newest of each rank.

_STEPS, _BUCKETS = 8, 8 * 48  # of a histogram of nanoseconds: to a doubling, and in all
_PID, _BEGAN, _ENDED, _TRACED, _TRACES, _HEADER = range(6)
_COUNT, _TOTAL, _FIRST_BUCKET, _LINE = 0, 1, 2, 2 + _BUCKETS
# Calls, waits and work each have a stack of their disjoint busy intervals. After a header, an entry is an
# interval's end, and the nanoseconds that are covered up to that end.
_DEPTH, _IS_TRUNCATED, _FIRST_ENTRY = range(3)
_MAX_DEPTH = 128
_STACK_WORDS = _FIRST_ENTRY + 2 * _MAX_DEPTH
_FIRST_WAIT, _FIRST_WORK = len(CALLS), len(CALLS) + len(WAITS)
# A sample follows a training step, when each page costs a TLB miss. So the header, the calls' stack and the
# short durations of the first histogram share one page.
_CALL_STACK = _HEADER
_LINES = _CALL_STACK + _STACK_WORDS
_WAIT_STACK = _LINES + len(KINDS) * _LINE
_WORK_STACK = _WAIT_STACK + _STACK_WORDS
_RING = _WORK_STACK + _STACK_WORDS

clock = time.monotonic_ns
Note = Callable[[int, int], None]  # takes a start and an end on `clock`


@native.inline
def _cover_interval(stack: Int64s, began: int, start: int, end: int) -> int:
    """Add an interval to `stack`, and return the nanoseconds of it that no other thread's interval covers.

    Intervals arrive in the order of their ends. The result is exact, except for an interval that contains
    more than half a stack of others, whose coverage is then estimated from the average since `began`.
    """
    entries, depth = stack[_FIRST_ENTRY:], stack[_DEPTH]
    previous_total = entries[2 * depth - 1] if depth else 0
    total_at_start = previous_total
    if depth and entries[2 * depth - 2] > start:
        end = max(end, entries[2 * depth - 2])
        while depth and entries[2 * depth - 2] > start:
            depth -= 1
        oldest_end, oldest_total = entries[2 * depth], entries[2 * depth + 1]
        lower_bound = entries[2 * depth - 1] if depth else 0
        if not depth and stack[_IS_TRUNCATED]:
            stack[_IS_TRUNCATED] = 0
            lower_bound = int(oldest_total * (max(start - began, 0) / max(oldest_end - began, 1)))
        total_at_start = max(lower_bound, oldest_total - (oldest_end - start))
    if depth == _MAX_DEPTH:
        depth //= 2
        for index in range(2 * depth):
            entries[index] = entries[2 * depth + index]
        stack[_IS_TRUNCATED] = 1
    total = max(total_at_start + end - start, previous_total)
    entries[2 * depth] = end
    entries[2 * depth + 1] = total
    stack[_DEPTH] = depth + 1
    return total - previous_total


@native.inline
def _approximate_log2(value: int) -> float:
    """Within 0.01, from the bits of a float32. A call into libm would touch several cold pages."""
    bits = np.float32(value).view(np.int32)
    fraction = (bits & 0x7FFFFF) / 0x800000
    return (bits >> 23) - 127 + fraction + 0.346 * fraction * (1 - fraction)


@native.inline
def _record_span(address: int, kind: int, totals_address: int, start: int, end: int) -> None:
    words = numba.carray(native.pointer(address), _RING + 3 * SPANS, np.int64)
    line, span = _LINES + kind * _LINE, end - start
    words[line + _COUNT] += 1
    stack = _CALL_STACK if kind < _FIRST_WAIT else _WAIT_STACK if kind < _FIRST_WORK else _WORK_STACK
    words[line + _TOTAL] += _cover_interval(words[stack:], words[_BEGAN], start, end)
    words[line + _FIRST_BUCKET + min(int(_STEPS * _approximate_log2(max(span, 0) + 1)), _BUCKETS - 1)] += 1
    if totals_address:
        totals = numba.carray(native.pointer(totals_address), 2, np.int64)
        totals[_COUNT] += 1
        totals[_TOTAL] += span
    if words[_TRACES]:
        at = _RING + 3 * (words[_TRACED] % SPANS)
        words[at], words[at + 1], words[at + 2] = kind, start, span
        words[_TRACED] += 1


@kernel("void(int64, int64, int64, int64, int64)")
def _note(address: int, kind: int, totals_address: int, start: int, end: int) -> None:
    _record_span(address, kind, totals_address, start, end)


@kernel("boolean(int64, int64, int64, int64, int64, int64, int64)")
def _note_if_equal(
    word_address: int, expected: int, address: int, kind: int, totals_address: int, start: int, end: int
) -> bool:
    if native.load_acquire(word_address) != expected:
        return False
    _record_span(address, kind, totals_address, start, end)
    return True


def guard_note(note: Any, word: Word, expected: int) -> Callable[[int, int], bool]:
    """A `note` that first checks that `word` is `expected`, and returns whether it is.

    One kernel call does both, since a second one on cold caches would add a fifth to a learner's wait.
    """
    return partial(native.direct(_note_if_equal), word.address, expected, *note.args)


class Meter:
    def __init__(self, path: str | None = None, *, traces: bool = False) -> None:
        """An owner creates it, and a client opens it by its `path`."""
        self._file = SharedFile(path)
        self.path = self._file.path
        self._words = self._file.map(8 * (_RING + 3 * SPANS)).view(np.int64)
        self._words[_TRACES] |= traces
        self._lines = self._words[_LINES:_WAIT_STACK].reshape(len(KINDS), _LINE)

    # The rank's side

    def begin(self) -> None:
        self._words[_PID], self._words[_BEGAN] = os.getpid(), self._words[_BEGAN] or clock()

    def end(self) -> None:
        self._words[_ENDED] = clock()

    def note(self, kind: str, totals: Int64s | None = None) -> Note:
        """Each call is also added to `totals`, which is a count and a sum of nanoseconds."""
        totals_address = 0 if totals is None else address_of(totals)
        note: Any = partial(native.direct(_note), address_of(self._words), KINDS.index(kind), totals_address)
        note.memory = self._words, totals  # which must outlive it
        return note

    def timed(self, kind: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """For calls that are not so frequent that a wrapper matters."""
        note = self.note(kind)

        def call(*arguments: Any, **options: Any) -> Any:
            start = clock()
            try:
                return function(*arguments, **options)
            finally:
                note(start, clock())

        return call

    # The owner's side

    @property
    def elapsed(self) -> float:
        began, ended = self._words[_BEGAN : _ENDED + 1].tolist()
        return ((ended or clock()) - began) / 1e9 if began else 0

    def count(self, kind: str) -> int:
        return self._lines.item(KINDS.index(kind), _COUNT)

    def seconds(self, kind: str) -> float:
        """Time in which several threads are inside calls counts once, for the call that ends first."""
        return self._lines.item(KINDS.index(kind), _TOTAL) / 1e9

    def cpu_seconds(self) -> float:
        """Those of the rank's process, or 0 if it is not at work."""
        try:
            pid = self._words.item(_PID)
            return time.clock_gettime(~pid << 3 | 2) if pid else 0  # as clock_getcpuclockid(3) names it
        except OSError:
            return 0

    def summary(self, kinds: tuple[str, ...]) -> dict[str, dict[str, float]]:
        """Quantiles are right to within 5%."""
        summaries = {}
        for kind in kinds:
            if count := self.count(kind):
                ranks = np.cumsum(self._lines[KINDS.index(kind), _FIRST_BUCKET:])
                buckets = np.searchsorted(ranks, ranks[-1] * np.array([0.5, 0.99]))
                median, p99 = (2 ** ((buckets + 0.5) / _STEPS) / 1e9).tolist()
                summaries[kind] = {
                    "count": count,
                    "seconds": self.seconds(kind),
                    "median": median,
                    "p99": p99,
                }
        return summaries

    def spans(self) -> Int64s:
        """Lines of (kind, start in nanoseconds since 1970, duration)."""
        spans = self._words[_RING:].reshape(SPANS, 3)[: self._words[_TRACED]].copy()
        spans[:, 1] += time.time_ns() - clock()
        return spans
