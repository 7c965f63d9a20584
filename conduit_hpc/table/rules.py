"""Samplers say how rows are drawn, limiters say when, and views say what is made of an episode's steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from conduit_hpc.table.checks import real_number, whole_number

MAX_MASS = 1e290  # Any number of these still has a finite sum.


def _check(rule: object, check: Callable[[str, Any], object], *names: str) -> None:
    for name in names:
        object.__setattr__(rule, name, check(name, getattr(rule, name)))


@dataclass(frozen=True)
class Uniform:
    """Draws every row with the same chance, with replacement."""


@dataclass(frozen=True)
class Prioritized:
    """Draws a row in proportion to `(priority + eps) ** alpha`. `beta` is the exponent of the weights."""

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    def __post_init__(self) -> None:
        _check(self, real_number, "alpha", "beta", "eps")
        if self.max_priority < 1:
            raise ValueError(
                f"with alpha {self.alpha:g} and eps {self.eps:g}, a priority of 1 would overflow"
            )

    @property
    def max_priority(self) -> float:
        return MAX_MASS ** (1 / max(self.alpha, 1)) - self.eps


@dataclass(frozen=True)
class Fifo:
    """A queue: each row once, each writer's rows in order, and writers wait when it is full."""


@dataclass(frozen=True)
class Epochs:
    """On-policy: a full table is handed out `n` times in shuffled minibatches, and then emptied."""

    n: int = 1

    def __post_init__(self) -> None:
        _check(self, whole_number, "n")


@dataclass(frozen=True)
class MinSize:
    """Holds sampling back until the table has had `n` rows."""

    n: int

    def __post_init__(self) -> None:
        _check(self, whole_number, "n")


@dataclass(frozen=True)
class SamplesPerInsert:
    """Keeps `ratio * rows written - rows sampled` within `tolerance` of `ratio * min_size`.

    Whichever side is ahead waits. Sampling starts once the table has had `min_size` rows.
    """

    ratio: float
    min_size: int
    tolerance: float

    def __post_init__(self) -> None:
        _check(self, real_number, "ratio", "tolerance")
        _check(self, whole_number, "min_size")
        if not self.ratio:
            raise ValueError("ratio must be more than 0")


class Reach(NamedTuple):
    """A window starts every `stride` steps, and reads this many steps `behind` and `ahead` of its start."""

    behind: int
    ahead: int
    stride: int

    @property
    def overlap(self) -> int:
        return self.behind + self.ahead


@dataclass(frozen=True)
class Transitions:
    """Delivers a step with its `n_step` return, and the observations before and after as frame stacks."""

    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1

    def __post_init__(self) -> None:
        _check(self, whole_number, "n_step", "frame_stack")
        _check(self, real_number, "gamma")
        if self.gamma > 1:
            raise ValueError(f"gamma must be from 0 to 1, not {self.gamma}")

    @property
    def reach(self) -> Reach:
        return Reach(self.frame_stack - 1, self.n_step, 1)


@dataclass(frozen=True)
class Sequences:
    """Delivers windows of `length` steps, which start every `stride` steps of an episode."""

    length: int
    stride: int = 1

    def __post_init__(self) -> None:
        _check(self, whole_number, "length", "stride")

    @property
    def reach(self) -> Reach:
        return Reach(0, self.length, self.stride)


Sampler = Uniform | Prioritized | Fifo | Epochs
Limiter = MinSize | SamplesPerInsert
View = Transitions | Sequences
