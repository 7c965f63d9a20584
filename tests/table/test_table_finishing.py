"""Ragged fields and transforms."""

import numpy as np
import psutil
import pytest
import torch
from table.episodes import MOST_TOKENS, tokens_of
from table.helpers import SAMPLERS, numbers_in, rows

from conduit_hpc import Fifo

FIELDS = {
    "number": {"dtype": "int64"},
    "text": {"tokens": {"shape": [MOST_TOKENS], "dtype": "int32", "ragged": True}},
    "points": {"shape": [3, 2], "dtype": "bfloat16", "ragged": True},
}


def ragged_rows(numbers):
    points = [np.full((number % 4, 2), number % 100, np.float32) for number in numbers]
    return {"number": list(numbers), "text": {"tokens": list(map(tokens_of, numbers))}, "points": points}


def ragged_numbers(batch):
    numbers = batch["number"].tolist()
    want = ragged_rows(numbers)
    for name, got, values in [
        ("text.tokens", batch["text"]["tokens"], want["text"]["tokens"]),
        ("points", batch["points"], want["points"]),
    ]:
        lengths = list(map(len, values))
        assert batch.lengths[name].tolist() == lengths and got.shape[1] == max(lengths, default=0)
        assert got.is_contiguous() and batch.lengths[name].device == got.device
        for row, value in zip(got, values, strict=True):
            assert row[: len(value)].tolist() == np.asarray(value).tolist() and not row[len(value) :].any()
    return numbers


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_ragged_rows_come_back_padded_to_the_longest_across_wrap_arounds(make_table, sampler):
    table = make_table(7, fields=FIELDS, sampler=SAMPLERS[sampler])
    for first in range(0, 60, 3):
        table.extend(ragged_rows([first, first + 1]))
        last = ragged_rows([first + 2])
        table.add(
            {"number": first + 2, "text": {"tokens": tokens_of(first + 2)}, "points": last["points"][0]}
        )
        assert set(ragged_numbers(table.sample(3))) <= set(range(first - 4, first + 3))


def exact_ragged_row(number, convert=np.asarray):
    """In the fields' own dtypes, so that it needs no conversion."""
    points = torch.full((number % 4, 2), number % 100, dtype=torch.bfloat16)
    return {
        "number": number,
        "text": {"tokens": convert(np.array(tokens_of(number), np.int32))},
        "points": points,
    }


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_single_ragged_rows_in_their_own_dtypes_are_copied_and_checked(make_table, sampler, convert):
    table = make_table(7, fields=FIELDS, sampler=SAMPLERS[sampler])
    for number in range(9000):  # round the annex's chunks too
        table.add(row := exact_ragged_row(number, convert))
        row["text"]["tokens"][:], row["points"][:] = -1, -1
        if number % 7 == 6 and (table.sampler == Fifo() or number % 10 == 0):
            assert set(ragged_numbers(table.sample(7))) <= set(range(number - 6, number + 1))
    for bad in (np.ones(MOST_TOKENS + 1, np.int32), np.ones((2, 1), np.int32), np.ones((), np.int32)):
        with pytest.raises(ValueError, match=r"text\.tokens"):
            table.add(exact_ragged_row(1) | {"text": {"tokens": convert(bad)}})


def test_a_queue_keeps_ragged_rows_whole_when_stale_ones_between_them_go(make_table):
    table = make_table(9, fields=FIELDS, sampler=Fifo(), max_staleness=1)
    for number in range(9):
        table.extend(ragged_rows([number]), version=1 + number % 2)
    table.version = 3
    assert ragged_numbers(table.sample(4)) == [1, 3, 5, 7]


def test_ragged_input_may_be_dense_nested_or_on_the_device(make_table, device):
    table = make_table(8, fields={"x": {"shape": [4], "dtype": "int64", "ragged": True}}, sampler=Fifo())
    parts = [torch.arange(length, device=device) for length in (3, 0)]
    for x in (parts, torch.nested.nested_tensor(parts, layout=torch.jagged), np.array([[5], [6]])):
        table.extend({"x": x})
    assert table.sample(6)["x"].tolist() == [[0, 1, 2], [0, 0, 0]] * 2 + [[5, 0, 0], [6, 0, 0]]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1] * 5, []], "at most 4"),
        ([[0.5], []], "cannot take"),
        ([[1]], "differ"),
        (3, "list"),
        ([1, 2], "shape"),
    ],
)
def test_bad_ragged_input_is_refused_by_name(make_table, tokens, message):
    table = make_table(8, fields=FIELDS)
    with pytest.raises((TypeError, ValueError), match=message) as error:
        table.extend(ragged_rows([1, 2]) | {"text": {"tokens": tokens}})
    assert "text.tokens" in str(error.value) and len(table) == 0


@pytest.mark.host
def test_only_real_elements_take_memory(make_table):
    table = make_table(1000, fields={"x": {"shape": [10**7], "dtype": "uint8", "ragged": True}})
    before = psutil.Process().memory_info().rss
    for _ in range(300):
        table.extend({"x": np.ones((100, 10_000), np.uint8)})
    assert psutil.Process().memory_info().rss - before < 30e6 and table.sample(2)["x"].shape == (2, 10_000)


def test_a_transform_maps_each_batch_and_never_the_rows_held(make_table):
    def double(batch):
        batch["obs"] *= 2
        return {"twice": batch["obs"], "weighted": batch.weights * batch["number"]}

    table = make_table(4, transform=double)
    table.add(rows(3))
    for _ in range(10):
        batch = table.sample(2)
        assert {name: x.tolist() for name, x in batch.items()} == {
            "twice": [[6, 8, 10]] * 2,
            "weighted": [3, 3],
        }
    table.update_priorities(batch.ids, [1, 1])


def test_a_transform_that_returns_nothing_is_refused(make_table):
    table = make_table(4, transform=lambda batch: None if numbers_in(batch) else batch)
    table.add(rows(3))
    with pytest.raises(TypeError, match="returns the batch's new fields"):
        table.sample(1)
