"""A table's settings, checked against each other."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from conduit_hpc.table.checks import whole_number
from conduit_hpc.table.rules import (
    MAX_MASS,
    Epochs,
    Fifo,
    Limiter,
    MinSize,
    Prioritized,
    Sampler,
    SamplesPerInsert,
    Uniform,
    View,
)

MAX_CAPACITY = 2**31 - 1  # An episode's links number rows in 32 bits.
UNLIMITED = 2**62
_ROUNDING = 1e-6  # so that a ratio such as 0.1 counts as written

Transform = Callable[[Any], Mapping[str, Any]]


@dataclass
class TableSpec:
    capacity: int
    sampler: Sampler = Uniform()  # noqa: RUF009 (immutable)
    limiter: Limiter | None = None
    view: View | None = None
    batch_size: int | None = None
    max_staleness: int | None = None
    transform: Transform | None = None

    def __post_init__(self) -> None:
        self._check_each()
        sampler, limiter = self.sampler, self.limiter
        self.epochs = sampler.n if isinstance(sampler, Epochs) else 0
        self.is_queue = isinstance(sampler, Fifo | Epochs)  # Rows leave as they are read.
        self.pace = limiter if isinstance(limiter, SamplesPerInsert) else None
        self.holds_writers = self.is_queue or self.pace is not None
        self.beta = sampler.beta if isinstance(sampler, Prioritized) else 0.0
        self.max_priority = sampler.max_priority if isinstance(sampler, Prioritized) else MAX_MASS
        self.min_size = limiter.n if isinstance(limiter, MinSize) else limiter.min_size if limiter else 1
        if self.epochs and self.max_staleness is None:
            self.max_staleness = 0
        self._check_together()
        if self.batch_size is not None:
            self.batch_size = self.check_batch_size(self.batch_size)
            self.check_pace(self.batch_size)

    def _check_each(self) -> None:
        self.capacity = whole_number("capacity", self.capacity)
        if self.capacity > MAX_CAPACITY:
            raise ValueError(f"capacity must be at most {MAX_CAPACITY:,}, not {self.capacity:,}")
        for name, kinds, expected in [
            ("sampler", Sampler, "Uniform(), Prioritized(), Fifo() or Epochs(n)"),
            ("limiter", Limiter | None, "MinSize(n), SamplesPerInsert(ratio, min_size, tolerance) or None"),
            ("view", View | None, "Transitions(), Sequences(length) or None"),
        ]:
            if not isinstance(getattr(self, name), kinds):
                raise TypeError(f"{name} must be {expected}, not {getattr(self, name)!r}")
        if not (self.transform is None or callable(self.transform)):
            raise TypeError(f"transform must be a function of a batch, not {self.transform!r}")
        if self.max_staleness is not None:
            self.max_staleness = whole_number("max_staleness", self.max_staleness, least=0)

    def _check_together(self) -> None:
        name = type(self.sampler).__name__
        if self.min_size > self.capacity:
            raise ValueError(
                f"the limiter waits for {self.min_size:,} rows, but the capacity is {self.capacity:,}: "
                "sampling would never start"
            )
        if self.is_queue and self.view:
            raise ValueError(
                f"{name} lets go of rows as they are read, and a view shares them between windows: "
                "use Uniform or Prioritized, or drop the view and give the fields a time axis"
            )
        if (self.is_queue and self.pace) or (self.epochs and self.limiter):
            raise ValueError(f"{name} already fixes when and how often a row is read: drop the limiter")
        self.check_window(1)

    def check_window(self, shards: int) -> None:
        """Refuses shards so small that a window's first step is evicted before its last is written."""
        if self.view and self.capacity // shards <= (overlap := self.view.reach.overlap):
            each = f" in each of {shards} shards" if shards > 1 else ""
            raise ValueError(
                f"a capacity of {self.capacity:,} is too small: {self.view} needs {overlap + 1:,} steps{each}"
            )

    def check_batch_size(self, batch_size: int | None, learners: int = 1) -> int:
        """The size of the batch that a caller asks for, if this table can ever fill it."""
        if batch_size is None:
            if self.batch_size is None:
                raise ValueError("pass a batch size to sample(), or give the table a batch_size")
            batch_size = self.batch_size
        batch_size = whole_number("batch_size", batch_size)
        if self.is_queue and batch_size * learners > self.capacity:
            each = f" for each of {learners} learners" if learners > 1 else ""
            raise ValueError(
                f"a {'generation' if self.epochs else 'queue'} of {self.capacity:,} rows can never fill "
                f"a batch of {batch_size:,}{each}"
            )
        return batch_size

    def check_pace(self, sampled: int, written: int = 1) -> None:
        """Refuses a tolerance in which readers and writers of this many rows could wait for each other."""
        if self.pace and (needed := (sampled + written * self.pace.ratio) / 2) > self.pace.tolerance:
            raise ValueError(
                f"{self.pace} would deadlock: to sample {sampled:,} rows and write {written:,} at a time, "
                f"the tolerance must be at least {needed:g}"
            )

    def may_write(self, inserted: int, sampled: int, mass: float) -> int:
        """The rows that the limiter lets in now. It never holds back what readers need to get going."""
        if not (pace := self.pace) or (inserted and not mass) or (self.view and inserted < pace.min_size):
            return UNLIMITED
        return max(
            pace.min_size + math.floor((sampled + pace.tolerance) / pace.ratio + _ROUNDING) - inserted, 0
        )

    def may_sample(self, inserted: int) -> int:
        """The rows that the limiter lets out, counted from the start."""
        if inserted < self.min_size:
            return 0
        if not (pace := self.pace):
            return UNLIMITED
        return math.floor((inserted - pace.min_size) * pace.ratio + pace.tolerance + _ROUNDING)

    def oldest_allowed(self, version: int) -> int:
        return 0 if self.max_staleness is None else max(version - self.max_staleness, 0)

    def describe(self, name: str, size: int, inserted: int, dropped: int) -> str:
        """The table's state, for the message of a wait."""
        state = [f"{name}, which holds {size:,} of {self.capacity:,} rows"]
        if self.limiter and inserted < self.min_size:
            state.append(f"needs {self.min_size:,} to start")
        if self.pace:
            state.append(f"keeps to {self.pace}")
        if self.epochs:
            state.append("hands out a generation when it is full")
        if dropped:
            state.append(f"has dropped {dropped:,} as more than {self.max_staleness} versions old")
        if self.view and size:
            state.append(f"draws a step once the {self.view.reach.ahead} after it are written")
            if size == self.capacity:
                state.append("may be too small for a window of each environment")
        if isinstance(self.sampler, Prioritized) and self.sampler.eps == 0 and size:
            state.append("never draws those of zero priority")
        return " and ".join(state)
