"""Where checked rows go: a shard, or the inbox of its owner."""

from typing import Protocol

import torch

from conduit_hpc.memory.base import Floats, Int64s
from conduit_hpc.table.rows import Rows
from conduit_hpc.table.schema import Row


class Sink(Protocol):
    """After an exception in `write` or a commit, `write_count` tells whether it has taken effect."""

    capacity: int
    device: torch.device
    write_count: int  # the rows committed so far

    def room(self) -> int: ...

    def write(self, rows: Rows) -> None: ...

    def try_pack(self, rows: Row, expected: int, room: int) -> int:
        """Writes the records of rows that a `Recognizer` knows, if they fit in one piece. A commit follows.

        Returns their number, or 0 if it has done nothing. It may be repeated before the commit.
        """

    def commit(self, count: int, priorities: Floats, version: int) -> None: ...


class StepSink(Sink, Protocol):
    def commit_steps(self, labels: Int64s, priorities: Floats, version: int) -> None:
        """The commit of one writer's steps, in the order of their streams."""
