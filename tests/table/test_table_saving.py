"""Saving, loading, and dealing saved rows to other shards."""

import itertools
import json
import resource
import signal
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from table.episodes import Diary, Playwright, step_fields
from table.helpers import PROPORTIONAL, assert_same_bits, by_number, fields, map_leaves, numbers_in, rows
from table.test_table_finishing import FIELDS, ragged_numbers, ragged_rows
from table.test_table_tiers import split  # noqa: F401

from conduit_hpc import (
    Epochs,
    Fifo,
    Prioritized,
    SamplesPerInsert,
    Sequences,
    Table,
    Transitions,
    Uniform,
    cli,
)
from conduit_hpc.table.saving import archive, dealing


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a täble.h5"


@pytest.fixture
def reloaded(path, device):
    def save_and_load(table, **options):
        table.save(path)
        return Table.load(path, device=device, **options)

    return save_and_load


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(archive, "BLOCK_BYTES", 200)


def assert_same_batches(one, other, count, size):
    for _ in range(count):
        first, second = one.sample(size, timeout=0), other.sample(size, timeout=0)
        assert map_leaves(torch.Tensor.tolist, first) == map_leaves(torch.Tensor.tolist, second)
        for name in ("ids", "versions", "probabilities", "weights"):
            assert torch.equal(getattr(first, name), getattr(second, name))


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(0.7, 0.5)])
@pytest.mark.parametrize("written", [3, 10, 15, 47])
def test_a_loaded_table_goes_on_as_an_unbroken_one(split, make_table, reloaded, sampler, written):  # noqa: F811
    table = make_table(10, sampler=sampler)
    for number in range(written):
        table.add(rows(number), number % 4 + 0.5, version=number)
    ids, _ = (table.sample(4).ids for _ in range(2))
    loaded = reloaded(table)
    assert repr(loaded) == repr(table) and loaded.inserted == written
    assert_same_batches(table, loaded, 5, 8)
    for both in (table, loaded):
        both.add(rows(written))
        both.update_priorities(ids, [9, 8, 7, 6])
    assert_same_batches(table, loaded, 5, 8)
    assert set(numbers_in(loaded.sample(3000))) == set(range(max(written - 9, 0), written + 1))


@pytest.mark.parametrize("sampler", [Fifo(), Epochs(2)])
def test_a_queue_and_a_generation_go_on_where_they_were(make_table, reloaded, sampler):
    table = make_table(12, sampler=sampler, batch_size=4)
    table.extend(rows(range(12)))
    for _ in range(1 if sampler == Fifo() else 7):
        table.sample() if len(table) else table.extend(rows(range(12, 24)))
    if sampler == Fifo():
        table.extend(rows(range(12, 16)))
    else:
        table.sample()
    loaded = reloaded(table)
    assert_same_batches(table, loaded, 3 if sampler == Fifo() else 5, 4)
    assert len(loaded) == 0


def test_the_limiter_and_the_staleness_bound_hold_across_a_save(make_table, reloaded):
    paced = make_table(100, limiter=SamplesPerInsert(2, 4, 8))
    paced.extend(rows(range(6)))
    paced.sample(8)
    paced = reloaded(paced)
    paced.sample(4, timeout=0)
    with pytest.raises(TimeoutError):
        paced.sample(1, timeout=0)
    fresh = make_table(100, max_staleness=2)
    for version in (5, 9):
        fresh.add(rows(version), version=version)
    fresh.version = 10
    fresh = reloaded(fresh)
    fresh.add(rows(7), version=7)
    assert by_number(fresh.sample(50), "versions") == {9: 9} and (fresh.version, fresh.dropped) == (10, 2)


@pytest.mark.parametrize("sampler", [Uniform(), PROPORTIONAL])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("view", [Transitions(), Transitions(3, 0.5, 3), Sequences(5, 2)])
def test_episodes_come_back_whole_and_new_ones_evict_them(split, make_table, reloaded, view, ragged, sampler):  # noqa: F811
    table, diary, numbers = (
        make_table(90, fields=step_fields(ragged), view=view, sampler=sampler),
        Diary(view),
        itertools.count(1),
    )
    for start in range(3):
        playwright = Playwright(diary, table.writer(3), 3, numbers, start, ragged=ragged, mean_length=9)
        for _ in range(23):
            playwright.step()
        before, table = table, reloaded(table)
        assert_same_batches(before, table, 2, 64)
        assert len(table) == len(before) and diary.check(table.sample(300))


def test_ragged_fields_and_every_dtype_keep_their_bits(make_table, reloaded):
    table = make_table(7, fields=FIELDS)
    table.extend(ragged_rows(range(20)))
    assert set(ragged_numbers(reloaded(table).sample(300))) == set(range(13, 20))
    kinds = [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.float64]
    row = {str(kind): torch.tensor([[1, 0, 1]]).to(kind) for kind in kinds} | {
        "none": torch.empty(2, 0),
        "é/ü": torch.tensor(3),
    }
    for its in (
        row,
        {f"field {n}": torch.tensor(n) for n in range(2000)},
        {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}},
    ):
        table = make_table(2)
        table.add(its)
        got = reloaded(table).sample(1)
        for name, value in its.items():
            assert isinstance(value, dict) or assert_same_bits(got[name][0], value) is None


def test_an_empty_table_and_a_transform(make_table, reloaded, path):
    assert len(reloaded(make_table(5, fields=fields(), sampler=PROPORTIONAL))) == 0
    table = reloaded(make_table(5, transform=dict), transform=lambda batch: {"twice": 2 * batch["number"]})
    table.add(rows(4))
    assert table.sample(1)["twice"].item() == 8
    with pytest.raises(ValueError, match="had a transform"):
        Table.load(path)


def test_plain_h5py_reads_it(make_table, path):
    table = make_table(4, sampler=PROPORTIONAL)
    table.extend(rows(range(6)), np.arange(6.0))
    table.save(path)
    with h5py.File(path) as file:
        assert (
            file.attrs["version"] == 2
            and json.loads(file["header"][()])["tables"]["table"]["settings"]["capacity"] == 4
        )
        assert file["table/rows"]["number"].tolist() == file["table/masses"][:].tolist() == [2, 3, 4, 5]
        assert np.array_equal(file["table/rows"]["info.bytes"], rows(range(2, 6))["info"]["bytes"])
        assert dict(zip(range(2, 6), file["table/ids"], strict=True)) == by_number(table.sample(200), "ids")


def test_load_takes_the_rows_and_priorities_into_other_settings(make_table, path):
    table = make_table(4, sampler=Prioritized(0.5, 1, 0))
    table.extend(rows(range(6)), [1, 1, 1, 4, 9, 16], version=3)
    table.save(path)
    larger = make_table(9, sampler=PROPORTIONAL, load=path)
    larger.add(rows(6))
    batch = larger.sample(3000)
    assert by_number(batch, "probabilities") == pytest.approx(
        {2: 1 / 46, 3: 4 / 46, 4: 9 / 46, 5: 16 / 46, 6: 16 / 46}
    )
    assert not batch.versions.any() and numbers_in(make_table(4, sampler=Fifo(), load=path).sample(4)) == [
        2,
        3,
        4,
        5,
    ]
    for options, fault in [
        ({"capacity": 3}, "4 rows, and the capacity is 3"),
        ({"capacity": 9, "fields": fields(4)}, "fields were"),
    ]:
        with pytest.raises(ValueError, match=fault):
            make_table(**options, load=path)


def test_a_damaged_file_is_refused_or_harmless_and_never_gives_other_rows(make_table, path, capsys):
    table = make_table(60, sampler=PROPORTIONAL)
    table.extend(rows(range(60)), np.arange(60.0), version=2)
    table.save(path)
    whole, want, refused = path.read_bytes(), table.sample(500), 0
    for place in range(0, len(whole), 37):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        try:
            batch = Table.load(path).sample(500)
        except ValueError as error:
            refused += str(path) in str(error)
        else:
            assert numbers_in(batch) == numbers_in(want) and batch.weights.tolist() == want.weights.tolist()
    assert refused > 100
    for size in (0, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        assert cli.main(["inspect", str(path)]) == 2 and "is damaged" in capsys.readouterr().err
    path.write_bytes(whole)
    assert cli.main(["inspect", str(path)]) == 0 and "60 rows" in capsys.readouterr().out
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 3
    with pytest.raises(ValueError, match="format version 3, and this release reads versions 1 to 2"):
        Table.load(path)


def test_a_full_disk_gets_an_error_and_costs_no_earlier_file(path):
    script = f"""
import resource, signal, numpy, conduit_hpc
table = conduit_hpc.Table(10_000)
table.add({{"x": 1.0}})
table.save({str(path)!r})
table.extend({{"x": numpy.zeros(9000, "f")}})
signal.signal({signal.SIGXFSZ.value}, signal.SIG_IGN)
for size in (0, 500, 30_000, 109_000):
    resource.setrlimit({resource.RLIMIT_FSIZE}, (size, -1))
    try:
        table.save({str(path)!r})
    except OSError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr, done.stdout.count("cannot save the table: File too large")) == (
        0,
        "",
        4,
    )
    assert len(Table.load(path)) == 1 and list(path.parent.iterdir()) == [path]


@pytest.mark.host
def test_rows_stream_without_a_second_copy(make_table, path, monkeypatch):
    monkeypatch.undo()
    table = make_table(2000)
    for _ in range(20):
        table.extend({"x": np.ones((100, 10_000), np.float32)})
    tracemalloc.start()
    table.save(path)
    saving = tracemalloc.get_traced_memory()[1]
    assert len(Table.load(path)) == 2000
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 10e6 and loading < 90e6


@settings(max_examples=200)
@given(*[st.lists(st.integers(0, 40), min_size=1, max_size=6)] * 2, st.integers(1, 50))
def test_dealing_gives_every_row_to_one_shard_and_none_too_many(sizes, capacities, layers):
    capacities[-1] += max(sum(sizes) - sum(capacities), not any(capacities))
    dealt = []
    for shard, capacity in enumerate(capacities):
        parts = dealing.layers_of(sizes, capacities, shard, layers).items()
        mine = [
            (source, row)
            for source, (_, starts, counts) in parts
            for a, n in zip(starts, counts, strict=True)
            for row in range(a, a + n)
        ]
        assert len(mine) <= capacity
        dealt += mine
    assert sorted(dealt) == [(source, row) for source, size in enumerate(sizes) for row in range(size)]
