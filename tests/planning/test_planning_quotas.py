"""The arithmetic that every owner repeats in a round, on random records."""

from collections import deque

import numpy as np
import pytest

from conduit_hpc.plane.quotas import COUNT, OFFSET, SOURCE, TAKER, QueueOrder, deal, enqueue, match, shares

pytestmark = pytest.mark.parametrize("owners", [1, 2, 3, 7, 64, 1024])

TRIALS = 60


@pytest.fixture
def random(owners):
    return np.random.default_rng(owners)


def amounts(random, count, most):
    """Any share of them may be zero."""
    return random.integers(most + 1, size=count) * (random.random(count) < random.random() * 1.5)


def even(capacity, owners):
    return (capacity + owners - 1 - np.arange(owners)) // owners


def totals(pieces, by, count):
    return np.bincount(pieces[:, by], pieces[:, COUNT], count).astype(np.int64)


def assert_takers_are_tiled(pieces):
    filled = {}
    for taker, offset, count in pieces[:, [TAKER, OFFSET, COUNT]].tolist():
        assert count > 0 and offset == filled.get(taker, 0)
        filled[taker] = offset + count


def test_match_serves_all_it_can_from_home_first_and_in_few_pieces(owners, random):
    for _ in range(TRIALS):
        takers = random.integers(1, 2 * owners + 1)
        supply, demand = amounts(random, owners, 40), amounts(random, takers, 40)
        homes, before = np.sort(random.integers(owners, size=takers)), supply.copy()
        pieces = match(supply, demand, homes)
        assert_takers_are_tiled(pieces)
        assert (supply == before).all() and len(pieces) <= owners + 2 * takers
        assert (totals(pieces, SOURCE, owners) <= supply).all()
        assert (totals(pieces, TAKER, takers) <= demand).all()
        assert pieces[:, COUNT].sum() == min(supply.sum(), demand.sum())
        local = pieces[pieces[:, SOURCE] == homes[pieces[:, TAKER]]]
        assert (totals(local, SOURCE, owners) == np.minimum(supply, np.bincount(homes, demand, owners))).all()


def test_shares_are_within_one_of_exact_and_nothing_without_mass(owners, random):
    for _ in range(TRIALS):
        masses = amounts(random, owners, 9) * 10.0 ** random.integers(-8, 8, size=owners)
        masses[random.integers(owners)] = 0.1
        masses *= 10.0 ** random.integers(-250, 250)
        rows = int(random.integers(1, 256 * owners))
        for uniform in (0.0, random.random(), np.nextafter(1, 0)):
            split = shares(masses, rows, uniform)
            assert split.sum() == rows and split.min() >= 0 and not split[masses == 0].any()
            assert np.abs(split - masses / masses.sum() * rows).max() <= 1 + 1e-6


def test_shares_are_exact_on_average(owners, random):
    masses = random.random(owners) ** 4
    mean = np.mean([shares(masses, 10, uniform) for uniform in np.arange(0.5, 1000) / 1000], axis=0)
    assert mean == pytest.approx(masses / masses.sum() * 10, abs=1.1e-3)


def test_equal_masses_get_equal_shares(owners, random):
    for _ in range(TRIALS):
        assert (shares(np.full(owners, random.random()), 256 * owners, random.random()) == 256).all()


@pytest.mark.parametrize("rows_a_shard", [0.4, 1, 5.5, 100])
@pytest.mark.parametrize("writers", ["one", "any"])
def test_deal_places_every_row_fills_before_it_evicts_and_keeps_shards_level(
    owners, random, rows_a_shard, writers
):
    capacities = even(max(int(rows_a_shard * owners), 1), owners)
    inserted, slack = np.zeros(owners, np.int64), max(int(rows_a_shard) // 16, 1)
    while inserted.sum() < 5 * capacities.sum():
        offered = amounts(random, owners, 3 * slack)
        if writers == "one":
            offered = offered.sum() * (np.arange(owners) == owners // 2)
        pieces = deal(offered, inserted, capacities, slack)
        assert (totals(pieces, SOURCE, owners) == offered).all() and len(pieces) <= 3 * owners
        inserted += totals(pieces, TAKER, owners)
        assert np.minimum(inserted, capacities).sum() == min(inserted.sum(), capacities.sum())
        assert not inserted[capacities == 0].any()
        fair = capacities * inserted.sum() / capacities.sum()
        assert (inserted - fair).max() <= slack + 1
        assert (fair - inserted).max() <= (slack + 1) * owners


def test_deal_keeps_the_rows_of_balanced_writers_at_home(owners, random):
    inserted, capacities = np.zeros(owners, np.int64), np.full(owners, 160)
    for _ in range(50):
        for writing in np.eye(2, dtype=np.int64)[:, random.integers(2, size=owners)]:
            pieces = deal(10 * writing, inserted, capacities, 10)
            assert (pieces[:, SOURCE] == pieces[:, TAKER]).all()
            inserted += 10 * writing


def test_deal_evicts_from_every_shard_under_a_lone_writer(owners):
    """Else a shard would hold its oldest rows for ever."""
    capacities, offered = np.full(owners, 32), 2 * (np.arange(owners) == 0)
    inserted = capacities.copy()
    for _ in range(40):
        inserted += totals(deal(offered * owners, inserted, capacities, 2), TAKER, owners)
    assert inserted.min() >= 3 * 32


def test_enqueue_takes_what_fits_and_no_writer_starves(owners, random):
    for turn in range(TRIALS):
        offered, room = amounts(random, owners, 9), amounts(random, owners, 9)
        pieces = enqueue(offered, room, turn)
        assert (totals(pieces, SOURCE, owners) <= offered).all()
        assert (totals(pieces, TAKER, owners) <= room).all()
        assert pieces[:, COUNT].sum() == min(offered.sum(), room.sum())
    offered, room = np.full(owners, 5), 1 * (np.arange(owners) == 0)
    assert {enqueue(offered, room, turn)[0, SOURCE] for turn in range(owners)} == set(range(owners))


def test_a_queue_over_shards_is_one_queue_split_evenly(owners, random):
    order, shards, line = QueueOrder(), [deque() for _ in range(owners)], deque()
    written = np.zeros(owners, np.int64)
    for turn in range(TRIALS):
        room = np.array([6 - len(shard) for shard in shards])
        order.push(pieces := enqueue(amounts(random, owners, 5), room, turn))
        for source, taker, _, count in pieces.tolist():
            rows = [(source, number) for number in range(written[source], written[source] + count)]
            written[source] += count
            shards[taker] += rows
            line += rows
        count, learners = int(random.integers(order.size + 1)), int(random.integers(1, 2 * owners + 2))
        assert_takers_are_tiled(pieces := order.pop(even(count, learners).tolist()))
        assert (totals(pieces, TAKER, learners) == even(count, learners)).all()
        popped = [shards[source].popleft() for source, _, _, rows in pieces.tolist() for _ in range(rows)]
        assert popped == [line.popleft() for _ in range(count)] and order.size == len(line)
