"""Files whose checksums hold, and which declare more than they have or point at other files."""

import fcntl
import json
import os
import shutil
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
from table import offline
from xxhash import xxh3_64_intdigest

from conduit_hpc import Table, Transitions, cli
from conduit_hpc.table.saving import archive, saved, tensors

VERSION_1 = Path(__file__).parents[1] / "job/version_1/checkpoints/000002"
FIELDS = {
    "obs": {"dtype": "int64"},
    "reward": {"dtype": "float64"},
    "words": {"shape": [4], "dtype": "int32", "ragged": True},
}


@pytest.fixture
def path(tmp_path):
    table = Table(10, fields=FIELDS, view=Transitions())
    writer = table.writer()
    for step in range(4):
        writer.add({"obs": step, "reward": 0.0, "words": [1, 2]}, terminated=step == 3)
    table.save(path := tmp_path / "table.h5")
    return path


@contextmanager
def resealed(path):
    """The file and its header, to change."""
    with h5py.File(path, "r+") as file:
        yield file, (header := json.loads(file["header"][()]))
        del file["header"]
        file["header"] = np.bytes_(text := json.dumps(header).encode())
        file.attrs["checksum"] = np.uint64(xxh3_64_intdigest(text))


def test_invalid_utf8_is_rejected_when_it_is_loaded(path):
    table = Table(2)
    table.add({"text": b"\xff"})
    table.save(path)
    with resealed(path) as (_, header):
        header["tables"]["table"]["settings"]["fields"]["text"]["dtype"] = "str"
    with pytest.raises(ValueError, match=r"is damaged: .*utf-8"):
        Table.load(path)


def put(content, key, value):
    *outer, last = (int(part) if part.isdigit() else part for part in key.split("."))
    for part in outer:
        content = content[part]
    content[last] = value


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("tables.table.shards.0.rows", 9, "declares 9 rows, and holds 4"),
        ("tables.table.shards.0.rows", 10**15, "the capacity is 10"),
        ("tables.table.shards.0.rows", -1, "shards.0.rows"),
        ("tables.table.shards", [], "a shard for each capacity"),
        ("tables.table.settings.capacity", 10**12, "capacity must be at most"),
        ("tables.table.settings.fields.obs.shape", [10**14], "of cpu memory"),
        ("tables.table.settings.fields.obs.shape", [2], "has rows of 16 bytes"),
        ("tables.table.settings.fields.obs", 3, "fields.obs"),
        ("tables.table.settings.sampler.kind", "Newest", "Newest"),
        ("tables.table.runs", [[0, 0, 10**12]], "lacks rows"),
        ("tables.table", {}, "settings: Field required"),
        ("checksums.table/rows", [0, []], "checksums.table/rows"),
        ("checksums.table/rows", [4, []], "a checksum for each block"),
    ],
)
def test_a_header_is_held_to_what_the_file_has(path, key, value, message):
    with resealed(path) as (_, header):
        put(header, key, value)
    with pytest.raises(ValueError, match=message):
        Table.load(path)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("rows_ragged/0/sizes", [8, 8, 8, 2**50], "the field 'words' cannot have"),
        ("rows_ragged/0/sizes", [20, 4, 4, 4], "the field 'words' cannot have"),
        ("rows_ragged/0/sizes", [8, 8, 8, -8], "the field 'words' cannot have"),
        ("rows_ragged/0/sizes", [8, 8, 8, 7], "the field 'words' cannot have"),
        ("rows_ragged/0/sizes", [16] * 4, "values is too short"),
        ("rows_ragged/0/sizes", [8], "a size for each row"),
        ("next", [1, 2, 3, 4], "names rows that are not there"),
        ("next", [1], "a value for each row"),
        ("ended", [4], "names rows that are not there"),
    ],
)
def test_sizes_and_links_stay_within_the_rows(path, name, values, message):
    with resealed(path) as (file, header):
        values = np.array(values, file[name := f"table/{name}"].dtype)
        del file[name]
        file[name], header["checksums"][name] = values, [4, [xxh3_64_intdigest(values)]]
    with pytest.raises(ValueError, match=f"is damaged: .*{message}"):
        Table.load(path)


def virtual(file, name, like):
    layout = h5py.VirtualLayout(like.shape, like.dtype)
    layout[...] = h5py.VirtualSource(like)
    file.create_virtual_dataset(name, layout)


def external(file, name, like):
    place = like.file.filename, like.id.get_offset(), like.nbytes
    file.create_dataset(name, like.shape or (1,), like.dtype, external=[place])


def linked(file, name, like):
    file[name] = h5py.ExternalLink(like.file.filename, like.name)


def linked_twice(file, name, like):
    linked(file, "other", like)
    file[name] = h5py.SoftLink("/other")


def compressed(file, name, like):
    file.create_dataset(name, data=np.atleast_1d(like[()]), compression="gzip")


def unwritten(file, name, like):
    file.create_dataset(name, (2**40,), like.dtype)


@pytest.mark.parametrize(
    ("name", "replace"),
    [
        ("table", linked),
        *(
            (name, replace)
            for name in ("header", "table/ids")
            for replace in (virtual, external, linked, linked_twice, compressed, unwritten)
        ),
    ],
)
def test_data_comes_from_the_file_itself(path, tmp_path, capsys, name, replace):
    with h5py.File(shutil.copy(path, tmp_path / "other.h5")) as other, h5py.File(path, "r+") as file:
        del file[name]
        replace(file, name, other[name])
    with pytest.raises(ValueError, match=r"is a link|does not lie in one piece within the file") as refusal:
        Table.load(path)
    assert (cli.main(["inspect", str(path)]), capsys.readouterr().err) == (2, f"conduit: {refusal.value}\n")


def test_long_labels_and_headers_are_not_read(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(archive, "MOST_JSON_BYTES", 100)
        with pytest.raises(ValueError, match="its header is over 100 B"):
            Table.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = np.ones(1000, int)
    with pytest.raises(ValueError, match="has format version None"):
        Table.load(path)


def test_a_tensor_is_held_to_its_dataset_and_to_the_free_memory(tmp_path, monkeypatch):
    def load():
        with closing(archive.Archive(path)) as opened:
            return tensors.load_tensors(opened, "weights")

    with archive.writing(path := tmp_path / "part.h5") as writer:
        tensors.save_tensors(writer, "weights", {"w": torch.ones(2**20)})
    assert load()["w"].sum() == 2**20
    monkeypatch.setattr(archive.psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    with pytest.raises(ValueError, match=r"needs 4\.0 MiB of memory, and 1\.0 MiB is free"):
        load()
    for shape in ([2**50], [2]):
        with resealed(path) as (_, header):
            put(header, "tensors.weights.0.3", shape)
        with pytest.raises(ValueError, match="does not hold a tensor of shape"):
            load()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("owners", 10**9, "owners: Input should be less than or equal to 100000"),
        ("owners", 3, "not those of 3 owners"),
        ("weights.owner", 2, "not those of 2 owners"),
        ("states", [], "states"),
        ("time", 1e300, "time"),
        ("tables.replay.shards.1.rows", 10**12, "declares 1,000,000,000,000 rows, and holds 23"),
        ("tables.replay.group", "elsewhere", "elsewhere/rows is missing"),
    ],
)
def test_a_manifest_is_held_to_its_files(tmp_path, capsys, key, value, message):
    manifest = saved.read_manifest(folder := shutil.copytree(VERSION_1, tmp_path / "copy"))
    put(manifest, key, value)
    (folder / saved.MANIFEST).write_bytes(saved.sealed(manifest))
    assert cli.main(["inspect", str(folder)]) == 2
    assert message in (printed := capsys.readouterr().err) and "is damaged" in printed


def test_a_huge_manifest_and_a_pipe_are_not_read(tmp_path):
    with (tmp_path / saved.MANIFEST).open("wb") as file:
        file.truncate(saved.MOST_JSON_BYTES + 1)
    with pytest.raises(ValueError, match=r"at most 256\.0 MiB"):
        Table.load(tmp_path)
    os.mkfifo(pipe := tmp_path / "pipe")
    for load in (Table.load, lambda path: Table(5, load=path)):
        with pytest.raises(ValueError, match="not a regular file"):
            load(pipe)


def test_reading_needs_no_lock_and_minds_none(path, tmp_path):
    offline.d4rl(data := tmp_path / "data.h5")
    with h5py.File(path), h5py.File(data):  # as in a notebook
        assert len(Table.load(path)) == len(Table(10, view=Transitions(), load=path)) == 4
        assert len(Table(100, load=data)) == 77
    with path.open("rb") as one, data.open("rb") as other:
        for file in (one, other):
            fcntl.flock(file, fcntl.LOCK_EX)
        assert (len(Table.load(path)), len(Table(100, load=data))) == (4, 77)
