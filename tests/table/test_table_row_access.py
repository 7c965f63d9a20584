"""`get`, `update`, `scan` and `clear`."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from table.episodes import Diary, Playwright, step_fields, steps
from table.helpers import PROPORTIONAL, SAMPLERS, fields, numbers_in, rows

from conduit_hpc import Epochs, Fifo, Sequences, Table, Transitions, Uniform

ALL_SAMPLERS = SAMPLERS | {"epochs": Epochs(2)}
TOKEN_FIELDS = {
    "number": {"dtype": "int64"},
    "tokens": {"shape": [4096], "dtype": "int32", "ragged": True},
    "note": {"dtype": "str"},
}


def scan_numbers(table, batch_size=3):
    return [number for batch in table.scan(batch_size) for number in numbers_in(batch)]


def scan_ids(table):
    return torch.cat([batch.ids for batch in table.scan(4)]).cpu()


@pytest.mark.parametrize("sampler", ALL_SAMPLERS.values(), ids=ALL_SAMPLERS)
def test_scan_and_get_return_stored_rows_and_consume_nothing(make_table, sampler):
    table = make_table(8, sampler=sampler, transform=lambda batch: {"other": batch["number"]})
    table.extend(rows(range(7)), version=3)
    assert [numbers_in(batch) for batch in table.scan(3)] == [[0, 1, 2], [3, 4, 5], [6]]
    ids = scan_ids(table)
    assert table.get_ids(range(7)).tolist() == ids.tolist()
    batch = table.get([ids[4], -1, ids[0], ids[4]])
    assert numbers_in(batch) == [4, 0, 4] and batch.ids.tolist() == ids[[4, 0, 4]].tolist()
    assert batch.versions.tolist() == [3] * 3 and batch.weights.tolist() == [1] * 3
    assert batch["obs"].device.type == table.device.type and len(table) == 7
    assert table.get([])["obs"].shape == (0, 3)


def test_get_selects_fields(make_table):
    table = make_table(4, fields=TOKEN_FIELDS)
    table.extend({"number": [1, 2], "tokens": [[5], [6, 7]], "note": ["a", "bc"]})
    ids = scan_ids(table)
    assert table.get(ids, fields="note") == {"note": ["a", "bc"]}
    batch = table.get(ids, fields=["tokens", "number"])
    assert {name: column.tolist() for name, column in batch.items()} == {
        "number": [1, 2],
        "tokens": [[5, 0], [6, 7]],
    }
    with pytest.raises(ValueError, match=r"fields must name some of .*'numbers'"):
        table.get(ids, fields=["numbers"])


def test_evicted_and_stale_rows_are_skipped(make_table):
    table = make_table(6, max_staleness=1)
    for number in range(6):
        table.add(rows(number), version=number % 2)
    ids = scan_ids(table)
    batches = table.scan(2)
    table.extend(rows([6, 7]), version=2)
    assert [numbers_in(batch) for batch in batches] == [[3, 5]]
    assert numbers_in(table.get(ids)) == [3, 5]
    table.update(ids, rows(range(100, 106)))
    assert scan_numbers(table) == [103, 105, 6, 7]


def test_a_queues_rows_keep_their_ids_when_stale_rows_are_dropped(make_table, device):
    table = make_table(6, sampler=Fifo(), max_staleness=1)
    for number in range(6):
        table.add(rows(number), version=1 - number % 2)
    ids, batches = scan_ids(table), table.scan(2)
    table.version = 2
    assert [numbers_in(batch) for batch in batches] == [[0], [2], [4]]
    table.update(ids, rows(range(100, 106)))
    for queue in (Table.from_bytes(table.to_bytes(), device=device), table):
        batch = queue.sample(3)
        assert numbers_in(batch) == [100, 102, 104] and batch.ids.tolist() == ids[::2].tolist()


@pytest.mark.parametrize("convert", [np.array, torch.tensor], ids=["arrays", "tensors"])
def test_update_changes_only_the_given_fields_and_the_last_duplicate_wins(make_table, device, convert):
    table = make_table(4, sampler=PROPORTIONAL)
    table.extend(rows(range(4)), [1, 2, 3, 4], version=5)
    ids, earlier = scan_ids(table), table.get(scan_ids(table))
    rewards = convert([10.0, 11.0, 12.0, 13.0])
    table.update(
        [ids[1], -1, ids[2], ids[1]],
        {"info": {"reward": rewards.to(device) if convert is torch.tensor else rewards}},
    )
    batch = table.get(ids)
    assert batch["info"]["reward"].tolist() == [0, 13, 12, 3]
    assert batch["number"].tolist() == numbers_in(earlier) and batch.versions.tolist() == [5] * 4
    sampled = table.sample(50)
    assert sampled.probabilities.tolist() == pytest.approx(((sampled["number"] + 1) / 10).tolist())


@pytest.mark.parametrize(
    ("new_fields", "error", "message"),
    [
        ({"number": [7, 8], "missing": [1, 2]}, ValueError, "'missing' is unknown"),
        ({"number": [7, 8], "obs": np.zeros((2, 4), np.int32)}, ValueError, "'obs' has shape"),
        ({"number": [7, 8, 9]}, ValueError, "3 rows of fields for 2 ids"),
        ({"number": [0.5, 1.5]}, TypeError, "'number' holds int64"),
        ({}, ValueError, "no fields"),
    ],
)
def test_an_invalid_update_changes_nothing(make_table, new_fields, error, message):
    table = make_table(4)
    table.extend(rows([0, 1]))
    with pytest.raises(error, match=message):
        table.update(scan_ids(table), new_fields)
    assert scan_numbers(table) == [0, 1]


def test_another_tables_ids_are_rejected(make_table):
    table, other_table = make_table(4), make_table(4)
    for each in (table, other_table):
        each.extend(rows([0, 1]))
    for call in (table.get, lambda ids: table.update(ids, {"number": [1, 2]})):
        with pytest.raises(ValueError, match="ids must come from this table"):
            call(scan_ids(other_table))


def test_repeated_ragged_updates_use_bounded_memory(make_table):
    table, random = make_table(16, fields=TOKEN_FIELDS), np.random.default_rng(0)
    expected = {number: [number] for number in range(16)}
    table.extend({"number": range(16), "tokens": list(expected.values()), "note": ["first"] * 16})
    ids = scan_ids(table)
    for step in range(600):
        numbers = random.choice(12, 4, replace=False).tolist()
        expected |= {number: [step] * int(random.integers(4097)) for number in numbers}
        tokens = [np.array(expected[number], np.int32) for number in numbers]
        table.update(ids[numbers], {"note": [f"step {step}"] * 4, "tokens": tokens})
    batch = table.get(ids)
    lengths = batch.lengths["tokens"].tolist()
    assert [row[:length] for row, length in zip(batch["tokens"].tolist(), lengths, strict=True)] == [
        *expected.values()
    ]
    assert batch["note"][numbers[0]] == "step 599" and batch["note"][12:] == ["first"] * 4
    assert table._sink.store._ragged_arena.size < 4 << 20  # of the 20 MB written


def test_an_update_of_steps_reaches_their_windows(make_table):
    table = make_table(8, view=Transitions(n_step=2, gamma=0.5))
    table.writer().extend({"obs": [0, 1, 2], "reward": [1.0, 1.0, 1.0]}, terminated=True, final_obs=3)
    ids = scan_ids(table)
    assert set(table.get(ids)) == {"obs", "reward"}
    table.update(ids[2:], {"obs": [20], "reward": [8.0]})
    batch = table.sample(50)
    transitions = set(zip(*(batch[name].tolist() for name in ("obs", "reward", "next_obs")), strict=True))
    assert transitions == {(0, 1.5, 20), (1, 5.0, 3), (20, 8.0, 3)}


def test_an_update_is_rejected_while_steps_have_copies_from_another_shard(device):
    table = Table.load(Path(__file__).parents[1] / "job" / "version_1", "episodes", device=device)
    ids = scan_ids(table)
    with pytest.raises(ValueError, match="saved from several shards"):
        table.update(ids[:1], {"reward": [1.0]})
    table.writer().extend(steps(range(1, table.capacity + 1), ragged=True))
    table.update(scan_ids(table)[:1], {"reward": [100.0]})
    assert next(table.scan(1))["reward"].tolist() == [100]


@pytest.mark.parametrize("max_staleness", [None, 5])
@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_a_cleared_table_refills_and_saves(make_table, device, sampler, max_staleness):
    table = make_table(7, sampler=sampler, max_staleness=max_staleness)
    for first, count in [(0, 5), (5, 4), (9, 7), (16, 1)]:
        numbers = list(range(first, first + count))
        table.extend(rows(numbers))
        ids = scan_ids(table)
        for each in (Table.from_bytes(table.to_bytes(), device=device), table):
            assert scan_numbers(each) == numbers and len(each) == count
            if sampler != Fifo():
                batch = each.sample(200)
                assert set(numbers_in(batch)) == set(numbers)
                assert batch.probabilities.tolist() == pytest.approx([1 / count] * 200)
        table.clear()
        table.update_priorities(ids, [9] * count if first == 16 else [1] * count)
        assert (len(table), len(table.get(ids).ids), table.dropped) == (0, 0, 0)
        with pytest.raises(TimeoutError):
            table.sample(1, timeout=0)
    assert table.inserted == 17


def test_clear_ends_a_generation(make_table):
    table = make_table(4, sampler=Epochs(3), batch_size=2)
    table.extend(rows(range(4)))
    batches = iter(table)
    next(batches)
    table.clear()
    assert list(batches) == []
    table.extend(rows(range(4, 8)))
    assert sorted(number for batch in table for number in numbers_in(batch)) == sorted([4, 5, 6, 7] * 3)


@pytest.mark.parametrize("sampler", [Uniform(), PROPORTIONAL], ids=["uniform", "prioritized"])
@pytest.mark.parametrize("view", [Transitions(2, frame_stack=3), Sequences(3)], ids=repr)
def test_no_window_reaches_a_cleared_step(make_table, device, sampler, view):
    table, diary = make_table(40, fields=step_fields(True), view=view, sampler=sampler), Diary(view)
    playwright = Playwright(diary, table.writer(3), 3, itertools.count(1), 0, ragged=True, mean_length=9)
    for step_count in (7, 20, 5, 9):
        numbers = [number for _ in range(step_count) for number in playwright.step()][-40:]
        expected = {number for number in numbers if diary.is_complete(number, numbers[0])}
        for each in (Table.from_bytes(table.to_bytes(), device=device), table):
            assert set(diary.check(each.sample(600))) == expected and len(each) == len(numbers)
        table.clear()


def test_a_table_without_fields_has_no_rows(make_table):
    table = make_table(4)
    table.clear()
    assert list(table.scan(2)) == [] and table.get([]) == {}


def test_equal_seeds_select_equal_rows(make_table):
    tables = [make_table(100, fields=fields(), seed=1), make_table(100, seed=2)]
    for table in tables:
        table.reseed(7)
        table.extend(rows(range(100)))
    first, second = (numbers_in(table.sample(20)) for table in tables)
    tables[0].reseed(8)
    assert first == second != numbers_in(tables[0].sample(20))


def test_a_batch_is_written_back_without_its_padding(make_table):
    table = make_table(8, fields=TOKEN_FIELDS)
    table.extend({"number": [0, 1, 2], "tokens": [[1, 0], [1, 2, 3], []], "note": ["a", "b", "c"]})
    batch = next(table.scan(3))
    batch["tokens"] *= 2
    table.update(batch.ids, batch)
    table.extend(batch)
    stored = next(table.scan(6))
    assert stored.lengths["tokens"].tolist() == [2, 3, 0] * 2
    assert stored["tokens"].tolist() == [[2, 0, 0], [2, 4, 6], [0, 0, 0]] * 2

    batch["tokens"][0, 2] = 9
    table.update(batch.ids, batch)
    assert table.get(batch.ids)["tokens"][0].tolist() == [2, 0, 9]


@pytest.mark.parametrize("sampler", ALL_SAMPLERS.values(), ids=ALL_SAMPLERS)
def test_load_leaves_out_rows_that_were_dropped_as_stale(make_table, sampler, tmp_path):
    source = make_table(8, max_staleness=1)
    for number, version in enumerate([0, 1, 0, 1, 2]):
        source.add({"number": number}, version=version)
    source.save(path := tmp_path / "table.h5")
    table = make_table(8, sampler=sampler, batch_size=2, load=path)
    assert [batch["number"].tolist() for batch in table.scan(8)] == [[1, 3, 4]]
    assert len(table) == table.inserted == 3
