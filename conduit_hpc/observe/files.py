"""Files that stay parseable after a failed write."""

import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

MAX_LINE_BYTES = 1 << 20


class RecordFile:
    """An append-only file that never keeps a part of a record.

    It is opened for each append, so it recovers when its file system or its directory does.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._valid_size: int | None = None  # set while the file may end in a partial record

    def append(self, records: bytes) -> None:
        with self.path.open("a+b", buffering=0) as file:
            self._remove_partial_record(file)
            self._valid_size = os.fstat(file.fileno()).st_size
            try:
                remaining = memoryview(records)
                while remaining:
                    remaining = remaining[os.write(file.fileno(), remaining) :]
            except OSError:
                with suppress(OSError):
                    self._remove_partial_record(file)
                raise
            self._valid_size = None

    def _remove_partial_record(self, file: BinaryIO) -> None:
        if self._valid_size is not None and os.fstat(file.fileno()).st_size > self._valid_size:
            file.truncate(self._valid_size)
        self._valid_size = None


class LineFile(RecordFile):
    """Also removes the partial line that a killed job has left, which would corrupt the next line."""

    def _remove_partial_record(self, file: BinaryIO) -> None:
        size = os.fstat(file.fileno()).st_size
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            offset = max(size - MAX_LINE_BYTES, 0)
            file.truncate(offset + os.pread(file.fileno(), MAX_LINE_BYTES, offset).rfind(b"\n") + 1)


def replace_file(
    path: Path, chunks: Iterable[str], run: Callable[[Callable[[], object]], object] = lambda step: step()
) -> None:
    """Write `path` completely or not at all. `run` executes each step that touches the file system."""
    partial_file = RecordFile(path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part"))
    try:
        for chunk in chunks:
            run(partial(partial_file.append, chunk.encode()))
        run(partial(partial_file.path.replace, path))
    except OSError:
        with suppress(OSError):
            run(partial_file.path.unlink)
        raise
