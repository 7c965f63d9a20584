"""Removes what MPI leaves in /dev/shm when a local job is killed as it starts, before its ranks can.

As a script, it outlives the launcher by a moment. It needs nothing but the standard library.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

MPI_FILES = re.compile(r"/dev/shm/(?:mpich_|sm_segment|vader_segment|osc_)\S*$", re.MULTILINE)
PATIENCE = 1.0  # seconds, for the ranks to die, and for another job to map a file that it has just made


def _files() -> set[str]:
    return {str(path) for path in Path("/dev/shm").glob("*") if MPI_FILES.match(str(path))}


def _sweep(candidates: set[str]) -> None:
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            candidates -= set(MPI_FILES.findall(maps.read_text(errors="replace")))
    for path in candidates:
        with suppress(OSError):
            if os.stat(path).st_uid == os.geteuid():
                os.unlink(path)


if __name__ == "__main__":
    before = _files()
    os.write(1, b"ready")
    if not os.read(0, 1) and (new := _files() - before):  # The launcher writes if all has gone well.
        time.sleep(PATIENCE)
        _sweep(new)
