"""A saved table, from one file or from a job's checkpoint, and the manifest that lists one of those."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from conduit_hpc.table.saving.archive import FORMAT, VERSION, Archive, check_version
from conduit_hpc.table.saving.manifest import MOST_JSON_BYTES, Manifest, check
from conduit_hpc.units import readable_size

MANIFEST, FOLDER = "manifest.json", "checkpoints"


def file_of(owner: int) -> str:
    return f"owner-{owner}.h5"


def sealed(manifest: dict[str, Any]) -> bytes:
    content = {"format": FORMAT, "version": VERSION, **manifest}
    return json.dumps(content | {"checksum": xxh3_64_hexdigest(json.dumps(content).encode())}).encode()


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"'{path}' is damaged: {error}") from None


def read_manifest(folder: Path) -> dict[str, Any]:
    with _blaming(path := folder / MANIFEST):
        if path.stat().st_size > MOST_JSON_BYTES or not path.is_file():
            raise ValueError(f"it is not a regular file of at most {readable_size(MOST_JSON_BYTES)}")
        manifest = json.loads(path.read_bytes())
        version = manifest["version"]
    check_version(path, version)  # A newer version may have other keys.
    with _blaming(path):
        checksum = manifest.pop("checksum")
        if xxh3_64_hexdigest(json.dumps(manifest).encode()) != checksum:
            raise ValueError("it fails its checksum")
        check(Manifest, manifest)
    return manifest


def checkpoints_in(output: Path) -> list[Path]:
    """The finished ones, oldest first."""
    found = [path for path in (output / FOLDER).glob("*") if path.name.isdecimal()]
    return sorted(found, key=lambda path: int(path.name))


class Checkpoint:
    """A saved table's file, a job's checkpoint, or the newest checkpoint in a job's output."""

    def __init__(self, path: Path, manifest: dict[str, Any] | None = None) -> None:
        self._archives: dict[int, Archive] = {}
        if path.is_dir():
            self.path = [path, *checkpoints_in(path), *checkpoints_in(path.parent) * (path.name == FOLDER)][
                -1
            ]
            self.manifest = manifest or read_manifest(self.path)
            self.format_version: int = self.manifest["version"]
            self.files = [self.path / file_of(owner) for owner in range(self.manifest["owners"])]
        else:
            self._archives[0] = Archive(path)
            self.path, self.files, self.manifest = path, [path], self._archives[0].header
            self.format_version = self._archives[0].version
            if not self.manifest.get("tables"):
                self.close()
                raise ValueError(f"'{path}' is one owner's part of a checkpoint: name its folder")

    def archive(self, owner: int) -> Archive:
        if owner not in self._archives:
            if owner >= len(self.files):
                raise ValueError(f"'{self.path}' is damaged: it has no shard {owner}")
            self._archives[owner] = archive = Archive(self.files[owner])
            if archive.header.get("part") != [self.manifest["id"], owner]:
                raise archive.fault("it belongs to another checkpoint or owner")
        return self._archives[owner]

    def table(self, name: str | None = None) -> "SavedTable":
        """The one of this name, or the only one."""
        tables = self.manifest["tables"]
        if name not in tables and (name is not None or len(tables) != 1):
            raise ValueError(f"'{self.path}' holds the tables {', '.join(tables)}: name one of them")
        return SavedTable(tables[name if name in tables else next(iter(tables))], self.archive)

    def verify(self) -> None:
        for owner in range(len(self.files)):
            self.archive(owner).verify()
        for table in map(self.table, self.manifest["tables"]):
            for source in range(len(table.shards)):
                table.archive(source)

    def close(self) -> None:
        for archive in self._archives.values():
            archive.close()


class SavedTable:
    def __init__(self, entry: dict[str, Any], archive: Callable[[int], Archive]) -> None:
        self.entry, self._archive, self._checked = entry, archive, set[int]()
        self.settings, self.group, self.shards = entry["settings"], entry["group"], entry["shards"]
        self.sizes: list[int] = [shard["rows"] for shard in self.shards]

    def archive(self, source: int) -> Archive:
        """That of one shard, once it is seen to hold the rows that are declared."""
        archive = self._archive(source)
        if source not in self._checked:
            if (held := archive[f"{self.group}/rows"].shape[0]) != (rows := self.sizes[source]):
                raise archive.fault(f"{self.group} declares {rows:,} rows, and holds {held:,}")
            self._checked.add(source)
        return archive

    def total(self, key: str) -> int:
        return sum(shard[key] for shard in self.shards)

    def most(self, key: str) -> Any:
        return max((shard[key] for shard in self.shards), default=0)

    def has(self, source: int, name: str) -> bool:
        return f"{self.group}/{name}" in self.archive(source)

    def column(self, source: int, name: str) -> Any:
        return self.archive(source)[f"{self.group}/{name}"]

    def by_row(self, source: int, name: str) -> Any:
        """A whole column with a number for each row."""
        if (column := self.column(source, name)).shape != (self.sizes[source],):
            raise self.archive(source).fault(f"{self.group}/{name} does not have a value for each row")
        return column.whole()

    def row_numbers(self, source: int, name: str, numbers: Any) -> Any:
        """Those of this column, unless one is beyond the shard's rows."""
        if numbers.dtype.kind != "i" or numbers.max(initial=-1) >= self.sizes[source]:
            raise self.archive(source).fault(f"{self.group}/{name} names rows that are not there")
        return numbers

    def links(self, source: int, name: str) -> Any:
        return self.row_numbers(source, name, self.by_row(source, name))
