"""A job's folder of checkpoints. One gets its name only when it is whole, and loses it before it goes."""

import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from conduit_hpc.plane.origin import lock_directory
from conduit_hpc.table.saving.archive import flush_folder
from conduit_hpc.table.saving.saved import FOLDER, MANIFEST, checkpoints_in, read_manifest, sealed

KEPT = 2

# The lock on this process's latest partial checkpoint. Jobs under `serve` may save in one output at once.
_partial_lock = ExitStack()


def begin(output: Path) -> Path:
    """A new folder to write into. It clears away what saves that were cut short have left."""
    (folder := output / FOLDER).mkdir(exist_ok=True)
    _partial_lock.close()
    for partial in folder.glob("[0-9]*.part"):
        with ExitStack() as held:
            if lock_directory(partial, held):
                shutil.rmtree(partial, ignore_errors=True)
    number = 1 + max((int(path.stem) for path in folder.iterdir() if path.stem.isdecimal()), default=0)
    (partial := folder / f"{number:06}.part").mkdir()
    lock_directory(partial, _partial_lock)
    return partial


def finish(partial: Path, manifest: dict[str, Any]) -> None:
    """Then it removes all but this run's newest."""
    with (partial / MANIFEST).open("xb") as file:
        file.write(sealed(manifest))
        file.flush()
        os.fsync(file.fileno())
    flush_folder(partial)
    partial.rename(partial.with_suffix(""))
    flush_folder(partial.parent)
    run_paths = []
    for path in checkpoints_in(partial.parent.parent):
        with suppress(OSError, ValueError):
            if read_manifest(path)["run"] == manifest["run"]:
                run_paths.append(path)
    for path in run_paths[:-KEPT]:
        with suppress(OSError):
            shutil.rmtree(path.rename(path.with_suffix(".part")))
