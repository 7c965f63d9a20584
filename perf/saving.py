"""Suite `saving`: saving and loading a table, against a plain write and read of as many bytes.

Both writes end with fsync. Both reads go into new memory, from the disk and then from the page cache.
"""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import conduit_hpc as conduit
from perf import OUTPUT
from perf.contenders import OURS
from perf.options import Options
from perf.report import Comparison, show_comparisons
from perf.workloads import TARGETED

BYTES = 400e6


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    _kept = action()  # Freeing it is not part of the time.
    return time.perf_counter() - start


def _write(path: Path, data: np.ndarray) -> None:
    with path.open("wb") as file:
        file.write(data.data)
        os.fsync(file.fileno())


def _uncache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(options: Options) -> dict[str, Any]:
    comparisons = []
    OUTPUT.mkdir(parents=True, exist_ok=True)
    for workload in options.pick_workloads(TARGETED):
        workload = replace(workload, capacity=int(BYTES / workload.row_bytes))
        table = conduit.Table(workload.capacity)
        table.extend(workload.rows(workload.capacity))
        times: dict[str, dict[str, list[float]]] = {
            what: {OURS: [], "plain": []} for what in ("save", "load", "load, cached")
        }
        with TemporaryDirectory(dir=OUTPUT) as folder:
            table.save(ours := Path(folder, "table.h5"))
            data = np.fromfile(ours, np.uint8)
            arms: dict[str, Any] = {
                OURS: (ours, table.save, conduit.Table.load),
                "plain": (
                    Path(folder, "plain"),
                    partial(_write, data=data),
                    partial(np.fromfile, dtype=np.uint8),
                ),
            }
            for repeat in range(options.repeats):
                for name in list(arms)[:: -1 if repeat % 2 else 1]:
                    path, save, load = arms[name]
                    path.unlink(missing_ok=True)
                    times["save"][name].append(1e3 * _seconds(partial(save, path)))
                    _uncache(path)
                    for what in ("load", "load, cached"):
                        times[what][name].append(1e3 * _seconds(partial(load, path)))
        comparisons += [Comparison(what, workload.name, its, 0.8) for what, its in times.items()]
    show_comparisons(f"Saving and loading {BYTES / 1e6:.0f} MB of rows: ms", comparisons)
    return {"comparisons": comparisons}
