"""The columns of one `put`, in an anonymous file. Readers map it copy-on-write.

A small parcel is plain bytes with the same layout, which travel in messages and use no file descriptor.

Whoever needs a file holds a shared lock on it. Once nobody does, its writer may fill it again, which is
several times quicker than filling fresh pages. Each filling has a stamp, so that a late reader can tell.
"""

import _thread
import fcntl
import io
import json
import math
import os
import secrets
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from conduit_hpc.locks import InterruptSafeLock
from conduit_hpc.memory import HOST
from conduit_hpc.memory.base import Int64s, aligned
from conduit_hpc.memory.host import address_of
from conduit_hpc.memory.mapping import map_file
from conduit_hpc.memory.shared import SharedFile
from conduit_hpc.transport.packing import pack

Cells = torch.Tensor | list[Any]

MAX_INLINE_BYTES = 16 << 10
KEPT_BYTES = 1 << 20  # A smaller file is not worth keeping.
KEPT_FILES, KEPT_SECONDS = 16, 60.0
_HEADER = 64  # the stamp, and where the footer starts


class Label(NamedTuple):
    """How another process on the node finds a parcel."""

    path: str
    inode: int
    stamp: int

    def open(self) -> BinaryIO:
        """The content stays as it is while this is open or mapped. FileNotFoundError if it has gone."""
        if os.stat(self.path).st_ino == self.inode:
            file = os.fdopen(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)
            with suppress(BlockingIOError):
                if os.fstat(file.fileno()).st_ino == self.inode:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    if int.from_bytes(file.read(8), "little") == self.stamp:
                        return file
            file.close()
        raise FileNotFoundError(self.path)

    @classmethod
    def of(cls, file: BinaryIO) -> "Label":
        descriptor = file.fileno()
        stamp = int.from_bytes(os.pread(descriptor, 8, 0), "little")
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, stamp)


def _lay_out(columns: Mapping[str, Any], rows: int) -> tuple[list[tuple[int, np.ndarray]], int]:
    """Pieces with their places, and the size: each column's bytes and lengths, then their layout as JSON."""
    placed, layout, end = [], {}, _HEADER
    for name, column in columns.items():
        kind, dtype, inner, lengths, pieces = pack(name, column, rows)
        start = end = aligned(end)
        for piece in pieces:
            placed.append((end, piece))
            end += piece.nbytes
        layout[name] = kind, dtype, inner, start, aligned(end)
        placed.append((aligned(end), np.append(0, np.cumsum(lengths)).astype(np.int64)))
        end = aligned(end) + 8 * rows + 8
    footer = np.frombuffer(json.dumps([rows, layout]).encode(), np.uint8)
    return [(0, np.array([secrets.randbits(63), end], "<i8")), *placed, (end, footer)], end + len(footer)


def _write_pieces(stream: BinaryIO, placed: Sequence[tuple[int, np.ndarray]]) -> None:
    end = 0
    for offset, piece in placed:
        end += stream.write(bytes(offset - end))
        end += stream.write(piece.reshape(-1).view(np.uint8).data)


class _Box:
    """A parcel's file, in its writer's hands."""

    def __init__(self) -> None:
        self.shared, self._mapped = SharedFile(), np.empty(0, np.uint8)
        weakref.finalize(self, self.shared.file.close)
        self.size = 0

    def fill(self, placed: Sequence[tuple[int, np.ndarray]], size: int) -> None:
        file = self.shared.file
        if self.size:
            if len(self._mapped) < size:
                self._mapped = self.shared.map(2 * size)  # so that the next may be larger
            file.truncate(size)
            base = address_of(self._mapped)
            for place, piece in placed:
                HOST.copy(base + place, address_of(piece), piece.nbytes)
        else:  # Written pages need no zeroing, and mapped ones do.
            with open(file.fileno(), "wb", closefd=False) as stream:
                _write_pieces(stream, placed)
        self.size = size
        self.shared.release()


class Packer:
    """Writes one client's parcels, and keeps the large ones for a while to use them again."""

    def __init__(self) -> None:
        self._kept: dict[_Box, float] = {}  # each until this time
        self._lock = InterruptSafeLock()
        self._is_sweeping = False

    @contextmanager
    def parcel(self, columns: Mapping[str, Any], rows: int) -> Iterator[Label | bytes]:
        """After an exception the file is closed, and never filled again: an owner may be about to open it."""
        placed, size = _lay_out(columns, rows)
        if size <= MAX_INLINE_BYTES:
            _write_pieces(content := io.BytesIO(), placed)
            yield content.getvalue()
            return
        box = (size >= KEPT_BYTES and self._lock.run(self._take_free_box, size)) or _Box()
        box.fill(placed, size)
        yield Label.of(box.shared.file)
        if size >= KEPT_BYTES:
            self._lock.run(self._keep_box, box)

    def _take_free_box(self, size: int) -> _Box | None:
        for box in sorted(self._kept, key=lambda box: abs(box.size - size)):
            if box.shared.claim():
                del self._kept[box]
                return box
        return None

    def _keep_box(self, box: _Box) -> None:
        if not self._is_sweeping:
            # Past `threading`, since a waiting client takes each thread there for a possible writer.
            _thread.start_new_thread(self._sweep, ())
            self._is_sweeping = (
                True  # after the start, so that an interrupt cannot leave it set for no thread
            )
        while len(self._kept) >= KEPT_FILES:
            del self._kept[next(iter(self._kept))]
        self._kept[box] = time.monotonic() + KEPT_SECONDS

    def _sweep(self) -> None:
        while sleep_seconds := self._lock.run(self._drop_expired_boxes):
            time.sleep(sleep_seconds)

    def _drop_expired_boxes(self) -> float:
        """Return the seconds until the next one expires, or 0 if none is left."""
        now = time.monotonic()
        self._kept = {box: deadline for box, deadline in self._kept.items() if deadline > now}
        self._is_sweeping = bool(self._kept)
        return min(self._kept.values(), default=now) - now


class Parcel:
    def __init__(self, source: Label | bytes) -> None:
        if isinstance(source, bytes):
            self._bytes = np.frombuffer(source, np.uint8).copy()
        else:
            with source.open() as file:
                self._bytes = map_file(file, os.fstat(file.fileno()).st_size, copy_on_write=True)
        footer = self._bytes[int.from_bytes(self._bytes[8:16].tobytes(), "little") :]
        self._rows, self._layout = json.loads(footer.tobytes())

    def cells(self, name: str, rows: Int64s) -> "Found":
        kind, dtype, inner, start, at = self._layout[name]
        edges = self._bytes[at : at + 8 * self._rows + 8].view(np.int64)
        unit = math.prod(inner) * getattr(torch, dtype).itemsize
        return Found(
            (kind, dtype, *inner),
            self._bytes,
            start + edges[rows] * unit,
            edges[rows + 1] - edges[rows],
            unit,
        )


class Found(NamedTuple):
    """Some cells of one column of one parcel."""

    form: tuple[Any, ...]
    memory: np.ndarray
    starts: Int64s
    lengths: Int64s
    unit: int

    def cell(self, index: int) -> Any:
        kind, dtype, *inner = self.form
        content = self.memory[self.starts[index] :][: self.lengths[index] * self.unit]
        if kind == "bytes":
            return content.tobytes()
        return _shaped(
            torch.from_numpy(content.copy()), dtype, *[self.lengths[index], *inner] * (kind != "scalars")
        )


def _shaped(content: torch.Tensor, dtype: str, *shape: int) -> torch.Tensor:
    its = getattr(torch, dtype)
    return content.view(its).view(shape) if len(content) else torch.empty(shape, dtype=its, device="cpu")


def assemble(parts: Sequence[tuple[Int64s, Found]], count: int) -> Cells:
    """One column, from each parcel's cells and their places in it. Cells that lie in order are not copied."""
    (_, first), lengths = parts[0], np.empty(count, np.int64)
    kinds, (_, dtype, *inner) = {found.form[0] for _, found in parts}, first.form
    is_odd = "bytes" in kinds or ("scalars" in kinds and len(kinds) > 1)
    if is_odd or any(found.form[1:] != first.form[1:] for _, found in parts):
        cells = {
            place: found.cell(index) for places, found in parts for index, place in enumerate(places.tolist())
        }
        return [cells[place] for place in range(count)]
    for places, found in parts:
        lengths[places] = found.lengths
    edges = np.append(0, np.cumsum(lengths))
    starts, size = edges[:-1] * first.unit, int(edges[-1]) * first.unit
    if len(parts) == 1 and np.array_equal(first.starts - first.starts[0], starts):
        content = torch.from_numpy(first.memory[first.starts[0] :][:size])
    else:
        content = torch.from_numpy(np.empty(size, np.uint8))  # which NumPy puts in huge pages
        for places, found in parts:
            sizes = found.lengths * found.unit
            HOST.move(
                np.stack(
                    [
                        found.memory.ctypes.data + found.starts,
                        sizes,
                        content.data_ptr() + starts[places],
                        sizes,
                    ],
                    1,
                )
            )
    values = _shaped(content, dtype, int(edges[-1]), *inner)
    if kinds == {"scalars"}:
        return values
    if kinds == {"dense"} and lengths.min() == lengths.max():
        return values.view(count, int(lengths[0]), *inner)
    return torch.nested.nested_tensor_from_jagged(
        values, torch.from_numpy(edges), min_seqlen=int(lengths.min()), max_seqlen=int(lengths.max())
    )
