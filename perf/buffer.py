"""The interface behind which every contender is timed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from perf.workloads import BLOCK, Rows, Workload

FILL_BYTES = 2**22


class UnsupportedError(Exception):
    """The contender cannot hold this workload, or has no such operation."""


@dataclass(frozen=True)
class Setup:
    workload: Workload
    prioritized: bool = False
    prefetch: bool = False
    view: str | None = None  # transitions or sequences
    device: str = "cpu"  # only conduit_hpc and TorchRL take another


class Buffer:
    """An empty buffer. Input is converted to the library's own types before the clock starts."""

    max_rows = 2**62  # lower for peers that would take minutes to fill

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.workload = setup.workload
        self.capacity, self.batch = min(setup.workload.capacity, self.max_rows), setup.workload.batch

    def convert_array(self, array: np.ndarray) -> Any:
        return array

    def convert_rows(self, rows: Rows) -> Any:
        return {name: self.convert_array(array) for name, array in rows.items()}

    def convert_row(self, row: Rows) -> Any:
        return self.convert_rows(row)

    def add(self, row: Any) -> None:
        raise UnsupportedError

    def extend(self, rows: Any) -> None:
        raise UnsupportedError

    def sample(self) -> Any:
        raise UnsupportedError

    def sample_and_update(self, priorities: Any) -> Any:
        """Draw a batch, read its weights and ids, and give its rows new priorities."""
        raise UnsupportedError

    def flush(self) -> None:
        """Return once every write has taken effect."""
        self.synchronize()

    def synchronize(self) -> None:
        """Return once the work queued on a GPU is done."""
        if self.setup.device != "cpu":
            import torch

            torch.cuda.synchronize()

    def close(self) -> None:
        """Release what garbage collection would not."""

    def fill(self) -> None:
        count = min(
            max(FILL_BYTES // self.workload.row_bytes, BLOCK), max(self.capacity // 1000, 2048), self.capacity
        )
        rows = self.convert_rows(self.workload.rows(count))
        for _ in range(0, self.capacity, count):
            self.extend(rows)
        self.flush()
