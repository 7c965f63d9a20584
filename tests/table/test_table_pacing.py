"""Epochs, staleness and the ratio of samples to inserts."""

import numpy as np
import pytest
from table.helpers import PROPORTIONAL, assert_drawn_in_proportion, in_threads, numbers_in, rows

from conduit_hpc import Epochs, Fifo, SamplesPerInsert, Uniform


def test_a_generation_is_handed_out_n_times_in_new_orders_and_then_is_gone(make_table):
    table = make_table(100, sampler=Epochs(3), batch_size=30)
    for first in (0, 100):
        table.extend(rows(range(first, first + 99)))
        with pytest.raises(TimeoutError, match="when it is full"):
            table.sample(timeout=0)
        table.add(rows(first + 99))
        batches = [numbers_in(batch) for batch in table]
        assert list(map(len, batches)) == [30, 30, 30, 10] * 3 and len(table) == 0
        epochs = np.concatenate(batches).reshape(3, 100)
        assert (np.sort(epochs) == np.arange(first, first + 100)).all() and len({*map(tuple, epochs)}) == 3


def test_every_row_is_as_likely_to_come_first(make_table):
    table, firsts = make_table(5, sampler=Epochs(2000), batch_size=5), []
    table.extend(rows(range(5)))
    firsts = [batch["number"][0].item() for batch in table]
    assert_drawn_in_proportion(firsts, [1] * 5)


@pytest.mark.parametrize("keeps_iterator", [False, True])
def test_leaving_early_discards_the_rest_of_that_generation_alone(make_table, keeps_iterator):
    table = make_table(4, sampler=Epochs(2), batch_size=2)
    table.extend(rows(range(4)))
    left = iter(table)
    next(left)
    with pytest.raises(TimeoutError):
        table.add(rows(9), timeout=0)
    if not keeps_iterator:
        del left
    _, batches = in_threads(lambda: table.extend(rows(range(4, 8))), lambda: list(map(numbers_in, table)))
    assert sorted(np.ravel(batches)) == [4, 4, 5, 5, 6, 6, 7, 7]


def test_a_lone_thread_that_overfills_a_generation_writes_nothing(make_table):
    table = make_table(4, sampler=Epochs(), batch_size=2)
    table.extend(rows(range(3)))
    with pytest.raises(RuntimeError, match="0 of 2 rows are written"):
        table.extend(rows([3, 4]))
    assert len(table) == 3


def test_a_generation_is_judged_as_it_opens(make_table):
    table = make_table(4, sampler=Epochs(2), batch_size=4)
    table.extend(rows(range(4)), version=1)
    table.extend(rows([4, 5]), version=2)
    table.extend(rows([6]), version=1)
    assert (len(table), table.dropped) == (2, 5)
    table.extend(rows([7, 8]), version=2)
    for batch in table:
        table.version += 1
        assert sorted(numbers_in(batch)) == [4, 5, 7, 8] and batch.versions.tolist() == [2] * 4
    assert (table.version, table.dropped) == (4, 5)


@pytest.mark.parametrize("sampler", [Uniform(), PROPORTIONAL, Fifo()], ids=repr)
@pytest.mark.parametrize("capacity", [7, 3000])
def test_stale_rows_are_dropped_and_counted_and_no_others(make_table, sampler, capacity):
    table, random = make_table(capacity, sampler=sampler, max_staleness=2), np.random.default_rng(capacity)
    held, written, dropped = {}, 0, 0
    for turn in range(120):
        version, count = max(turn // 4 - int(random.integers(5)), 0), int(random.integers(1, capacity // 3))
        count = min(count, capacity - len(held)) if sampler == Fifo() else count
        table.extend(rows(range(written, written + count)), version=version)
        held |= dict.fromkeys(range(written, written + count), version)
        written += count
        held = {n: v for n, v in held.items() if sampler == Fifo() or n >= written - capacity}
        fresh = {n: v for n, v in held.items() if v >= table.version - 2}
        held, dropped = fresh, dropped + len(held) - len(fresh)
        assert (len(table), table.dropped) == (len(held), dropped)
        if held:
            batch = table.sample(min(len(held), 1 + capacity // 20))
            numbers = numbers_in(batch)
            assert batch.versions.tolist() == [held[number] for number in numbers]
            if sampler == Fifo():
                assert numbers == list(held)[: len(numbers)]
                held = dict(list(held.items())[len(numbers) :])
            else:
                assert batch.probabilities.tolist() == pytest.approx([1 / len(held)] * len(numbers))
    assert dropped > capacity


def test_an_update_does_not_bring_a_stale_row_back(make_table):
    table = make_table(8, sampler=PROPORTIONAL, max_staleness=2)
    table.add(rows(5), version=5)
    old = table.sample(1).ids
    table.add(rows(9), version=9)
    table.version = 10
    table.update_priorities(old, [1000])
    assert set(numbers_in(table.sample(50))) == {9}
    with pytest.raises(ValueError, match="at least 10"):
        table.version = 9


def passes(call):
    for count in range(100):
        try:
            call()
        except TimeoutError:
            return count


def test_the_limiter_holds_back_whichever_side_is_ahead(make_table):
    table = make_table(100, limiter=SamplesPerInsert(2, 4, 2), batch_size=1)
    add, sample = lambda: table.add(rows(0), timeout=0), lambda: table.sample(timeout=0)
    assert [passes(call) for call in (sample, add, sample, add, sample)] == [0, 5, 4, 2, 4]
    with pytest.raises(ValueError, match="sample 8 rows"):
        table.sample(8)
    assert list(table) == []


def test_a_limiter_that_must_deadlock_is_refused_with_its_numbers(make_table):
    with pytest.raises(
        ValueError, match=r"ratio=2.0, min_size=4, tolerance=2.0.* sample 8 rows.* at least 5"
    ):
        make_table(100, limiter=SamplesPerInsert(2, 4, 2), batch_size=8)
    for bad in [(0, 1, 1), (1, 0, 1), (1, 1, -1)]:
        with pytest.raises(ValueError):
            SamplesPerInsert(*bad)


@pytest.mark.parametrize("ratio", [0.1, 1, 7.5])
def test_threads_keep_the_ratio_whatever_the_size_of_their_writes(make_table, ratio):
    table = make_table(50, limiter=SamplesPerInsert(ratio, 10, 8), batch_size=4)
    batches = int((400 - 10) * ratio + 8) // 4
    writer = lambda size: lambda: [table.extend(rows(range(size))) for _ in range(200 // size)]  # noqa: E731
    in_threads(writer(1), writer(100), lambda: [table.sample() for _ in range(batches)])
    with pytest.raises(TimeoutError, match="SamplesPerInsert"):
        table.sample(timeout=0)
