"""An HDF5 file of plain datasets and a JSON header, in which every byte of data has a checksum."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import psutil
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from conduit_hpc.table.saving.manifest import MOST_JSON_BYTES, Header, check
from conduit_hpc.units import readable_size

FORMAT, VERSION = "conduit_hpc", 2  # Files are written in this version, and read in it or any earlier one.
BLOCK_BYTES = 2 << 20  # A block has a checksum of its own, and stays in cache while that is taken.
MOST_LABEL_BYTES = 64


def _lines(array: NDArray[Any], size: int) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8).reshape(-1, size)


def check_memory(what: str, size: int) -> None:
    """A file with holes can be larger than any disk, so its size is no bound."""
    if size > BLOCK_BYTES and size > (free := psutil.virtual_memory().available):
        raise ValueError(f"{what} needs {readable_size(size)} of memory, and {readable_size(free)} is free")


def flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Output:
    """A file that keeps a failure to itself: HDF5 cannot close one that has failed, and crashes at exit."""

    def __init__(self, file: Any) -> None:
        self._file, self.seek, self.tell, self.read = file, file.seek, file.tell, file.read
        self.error: OSError | None = None

    def write(self, data: Any) -> None:
        rest = memoryview(data)
        try:
            while rest and not self.error:
                rest = rest[self._file.write(rest) :]
            if len(data) >= BLOCK_BYTES // 2:  # starts it on its way to the disk, beside the next checksum
                os.posix_fadvise(
                    self._file.fileno(), self.tell() - len(data), len(data), os.POSIX_FADV_DONTNEED
                )
        except OSError as error:
            self.error = error

    def truncate(self, size: int) -> None:
        try:
            self._file.truncate(size)
        except OSError as error:
            self.error = self.error or error

    def flush(self) -> None:
        pass

    def check(self) -> None:
        if self.error:
            raise self.error


class ColumnWriter:
    def __init__(self, dataset: Any, output: _Output) -> None:
        self._dataset, self._output, self._done, self._hash = dataset, output, 0, xxh3_64()
        self._size = dataset.dtype.itemsize * math.prod(dataset.shape[1:])
        self.block_rows = max(BLOCK_BYTES // max(self._size, 1), 1)
        self._shape, self._type = dataset.shape, dataset.id.get_type()
        self.sums: list[int] = []

    def append(self, rows: NDArray[Any]) -> None:
        lines = _lines(np.ascontiguousarray(rows), self._size) if rows.size else rows[:0]
        while len(lines) and self._size:
            room = self.block_rows - self._done % self.block_rows
            part, lines = lines[:room], lines[room:]
            self._hash.update(part.data)
            dataset, shape = self._dataset.id, (len(part), *self._shape[1:])
            (place := dataset.get_space()).select_hyperslab((self._done, *[0] * (len(shape) - 1)), shape)
            dataset.write(h5py.h5s.create_simple(shape), place, part, self._type)  # so nothing is converted
            self._output.check()
            self._done += len(part)
            if self._done % self.block_rows == 0 or self._done == self._shape[0]:
                self.sums.append(self._hash.intdigest())
                self._hash.reset()


class ArchiveWriter:
    def __init__(self, file: Any, output: _Output) -> None:
        self._file, self._output = file, output
        self.header: dict[str, Any] = {}
        self.columns: dict[str, ColumnWriter] = {}

    def column(self, name: str, dtype: DTypeLike, *shape: int) -> ColumnWriter:
        self.columns[name] = ColumnWriter(self._file.create_dataset(name, shape, dtype), self._output)
        return self.columns[name]

    def array(self, name: str, array: NDArray[Any]) -> None:
        self.column(name, array.dtype, *array.shape or (1,)).append(array)


@contextmanager
def writing(path: Path) -> Iterator[ArchiveWriter]:
    """A new file, which is on the disk once this ends."""
    with path.open("xb+", buffering=0) as raw:
        output = _Output(raw)
        with h5py.File(output, "w", libver=("v110", "v110")) as file:  # whose own structures have checksums
            yield (archive := ArchiveWriter(file, output))
            sums = {name: [column.block_rows, column.sums] for name, column in archive.columns.items()}
            text = json.dumps(archive.header | {"checksums": sums}).encode()
            file["header"] = np.bytes_(text)
            file.attrs.update(
                format=np.bytes_(FORMAT), version=VERSION, checksum=np.uint64(xxh3_64_intdigest(text))
            )
        output.check()
        os.fsync(raw.fileno())


class Column:
    """It checks each block as it first reads it."""

    def __init__(self, archive: "Archive", dataset: Any, block_rows: int, sums: list[int]) -> None:
        self._archive, self.block_rows, self._sums = archive, block_rows, sums
        self._name, self._offset, self.dtype, self.shape = (
            dataset.name,
            dataset.id.get_offset(),
            dataset.dtype,
            dataset.shape,
        )
        self.row_size = self.dtype.itemsize * math.prod(self.shape[1:])
        self.size = self.row_size * self.shape[0]
        if len(sums) != (-(-self.shape[0] // block_rows) if self.size else 0):
            raise ValueError(f"{self._name} does not have a checksum for each block")
        self._unchecked, self._kept = set(range(len(sums))), (-1, np.empty((0, 0), np.uint8))

    def read(self, start: int, target: NDArray[Any]) -> None:
        """Fills a contiguous array with the rows from `start` on."""
        if not target.size:
            return
        if not self.row_size or target.nbytes % self.row_size:
            raise self._archive.fault(f"{self._name} has rows of another size")
        self._check_holds(start + len(lines := _lines(target, self.row_size)))
        while len(lines):
            block, offset = divmod(start, self.block_rows)
            length = self._length(block)
            part, lines = lines[: length - offset], lines[length - offset :]
            if len(part) == length:
                self._read_block(block, part)
            else:
                part[:] = self._kept_block(block)[offset : offset + len(part)]
            start += len(part)

    def part(self, start: int, count: int) -> NDArray[Any]:
        self._check_holds(start + count)
        check_memory(self._place, count * self.row_size)
        self.read(start, array := np.empty((count, *self.shape[1:]), self.dtype))
        return array

    def whole(self) -> NDArray[Any]:
        return self.part(0, self.shape[0])

    def verify(self) -> None:
        """Checks the blocks that have not been read."""
        for block in sorted(self._unchecked):
            self._kept_block(block)

    @property
    def _place(self) -> str:
        return f"{self._name} in '{self._archive.path}'"

    def _check_holds(self, rows: int) -> None:
        if rows > self.shape[0]:
            raise self._archive.fault(f"{self._name} is too short")

    def _length(self, block: int) -> int:
        return min(self.block_rows, self.shape[0] - block * self.block_rows)

    def _kept_block(self, block: int) -> NDArray[np.uint8]:
        if self._kept[0] != block:
            check_memory(self._place, self._length(block) * self.row_size)
            self._read_block(block, lines := np.empty((self._length(block), self.row_size), np.uint8))
            self._kept = block, lines
        return self._kept[1]

    def _read_block(self, block: int, lines: Any) -> None:
        """Past h5py, whose calls cost too much for blocks this small."""
        at, rest = self._offset + block * self.block_rows * self.row_size, lines.reshape(-1).data
        while rest and (count := os.preadv(self._archive.descriptor, [rest], at)):
            at, rest = at + count, rest[count:]
        if rest or [xxh3_64_intdigest(lines)] != self._sums[block : block + 1]:
            raise self._archive.fault(f"block {block} of {self._name} fails its checksum")
        self._unchecked.discard(block)


class Archive:
    def __init__(self, path: Path) -> None:
        """Raises ValueError unless the file is one of ours."""
        self.path, self._size = path, path.stat().st_size
        self._columns: dict[str, Column] = {}
        with ExitStack() as opened:
            with self.blamed():
                if not path.is_file():
                    raise ValueError("it is not a regular file")
                # Through a Python file, HDF5 takes no lock, whatever HDF5_USE_FILE_LOCKING says.
                raw = opened.enter_context(path.open("rb", buffering=0))
                self._file, self.descriptor = opened.enter_context(h5py.File(raw, "r")), raw.fileno()
                kind, version, checksum = map(self._label, ("format", "version", "checksum"))
            if kind != FORMAT.encode():
                raise ValueError(f"'{path}' is not a saved table or a checkpoint")
            check_version(path, version)
            self.version = int(version)
            with self.blamed():
                self.header = self._read_header(checksum)
            self.close = opened.pop_all().close

    def _label(self, name: str) -> Any:
        """None, unless the attribute is one short value."""
        if name not in self._file.attrs:
            return None
        label = self._file.attrs.get_id(name)
        is_short = (
            label.shape == () and label.dtype.kind in "Siu" and label.dtype.itemsize <= MOST_LABEL_BYTES
        )
        return self._file.attrs[name] if is_short else None

    def _read_header(self, checksum: int) -> dict[str, Any]:
        if (dataset := self._dataset("header")).nbytes > MOST_JSON_BYTES:
            raise ValueError(f"its header is over {readable_size(MOST_JSON_BYTES)}")
        if xxh3_64_intdigest(text := dataset[()]) != checksum:
            raise ValueError("its header fails its checksum")
        check(Header, header := json.loads(text))
        return header

    def _dataset(self, name: str) -> Any:
        """HDF5 would open other files for a link, a virtual dataset, external storage or a filter."""
        node = self._file
        for part in name.split("/"):
            if not isinstance(node, h5py.Group) or part not in node:
                raise ValueError(f"{name} is missing")
            if node.id.links.get_info(part.encode()).type != h5py.h5l.TYPE_HARD:
                raise ValueError(f"{name} is a link")
            node = node[part]
        if (
            not isinstance(node, h5py.Dataset)
            or node.id.get_create_plist().get_layout() != h5py.h5d.CONTIGUOUS  # Filters need chunks.
            or node.external
            or (node.nbytes and (node.id.get_offset() or self._size) + node.nbytes > self._size)
        ):
            raise ValueError(f"{name} does not lie in one piece within the file")
        if node.dtype.hasobject:
            raise ValueError(f"{name} holds references, not data")
        return node

    def __contains__(self, name: str) -> bool:
        return name in self.header["checksums"]

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            with self.blamed():
                if not (dataset := self._dataset(name)).shape:
                    raise ValueError(f"{name} has no rows")
                self._columns[name] = Column(self, dataset, *self.header["checksums"][name])
        return self._columns[name]

    def verify(self) -> None:
        for name in self.header["checksums"]:
            self[name].verify()

    def fault(self, what: object) -> ValueError:
        return ValueError(f"'{self.path}' is damaged: {what}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise
        except (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError) as error:
            raise self.fault(error) from None


def check_version(path: Path, version: object) -> None:
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"'{path}' has format version {version!s:.40}, and this release reads versions 1 to {VERSION}"
        )
