"""Promises 3, 4 and 6: the distribution, ids and capacity."""

import math

import numpy as np
import pytest
import torch
from table.helpers import PROPORTIONAL, assert_drawn_in_proportion, by_number, numbers_in, rows

from conduit_hpc import MinSize, Prioritized, Uniform
from conduit_hpc.table import draws
from conduit_hpc.table.priorities import PriorityTree, descend

CAPACITIES = [1, 3, 5, 8, 9, 64, 65, 513]
SMALLEST = math.ulp(0)
replay_samplers = pytest.mark.parametrize(
    "sampler", [Uniform(), PROPORTIONAL], ids=["uniform", "prioritized"]
)


@pytest.fixture
def prioritized(make_table):
    def make(priorities, sampler=PROPORTIONAL, capacity=None):
        table = make_table(capacity or len(priorities), sampler=sampler)
        table.extend(rows(range(len(priorities))), priorities)
        return table

    return make


def seen(table, attribute="probabilities"):
    return by_number(table.sample(2000), attribute)


@pytest.mark.parametrize("scale", [1, 1 / 3, 10 * SMALLEST, 1e-310, 1e-300, 1e289])
@pytest.mark.parametrize("spacing", [1, 3, 8, 64, 777])
def test_rounding_never_picks_a_row_without_mass(scale, spacing):
    masses = np.zeros(8 * spacing)
    masses[: 5 * spacing : spacing] = np.array([0, 0.1, 0, 0.2, 0.3]) * scale
    tree = PriorityTree(len(masses), PROPORTIONAL)
    tree.insert(0, len(masses), masses)
    edges = np.array([1 / 6, 1 / 2])
    uniforms = np.sort([0, *np.nextafter(edges, 0), *edges, *np.nextafter(edges, 1), 0.3, np.nextafter(1, 0)])
    draw = np.empty((draws.LINES, len(uniforms)), np.int64)
    descend(tree._sums, tree._starts, uniforms, draw)
    assert set(draw[draws.SLOT]) == {spacing, 3 * spacing, 4 * spacing}
    assert np.array_equal(draw[draws.MASS].view(np.float64), masses[draw[draws.SLOT]])


@pytest.mark.parametrize("seed", range(10))
def test_the_extreme_uniforms_pick_rows_with_mass_in_any_tree(seed):
    random = np.random.default_rng(seed)
    for size in random.integers(1, 700, 50).tolist():
        masses = random.random(size) * 10.0 ** random.integers(-20, 3, size) * (random.random(size) < 0.3)
        masses[random.integers(size)] = 0.1
        tree, draw = PriorityTree(size, PROPORTIONAL), np.empty((draws.LINES, 2), np.int64)
        tree.insert(0, size, masses)
        descend(tree._sums, tree._starts, np.array([0, np.nextafter(1, 0)]), draw)
        assert masses[draw[draws.SLOT]].all()


@pytest.mark.parametrize("scale", [1, SMALLEST, 1e-315, 1e-300, 1e289])
def test_tiny_and_huge_masses_are_drawn_in_proportion(prioritized, scale):
    masses = np.array([0, 1, 0, 2, 3])
    batch = prioritized(masses * scale, capacity=8).sample(5000)
    assert_drawn_in_proportion(numbers_in(batch), masses)
    assert by_number(batch, "weights") == pytest.approx({1: 1, 3: 1 / 2, 4: 1 / 3})


@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("heavy", [0, -1], ids=["first", "last"])
def test_the_rows_at_either_end_get_their_share(prioritized, capacity, heavy):
    priorities = np.ones(capacity)
    priorities[heavy] = 98
    assert_drawn_in_proportion(numbers_in(prioritized(priorities).sample(20_000)), priorities)


@replay_samplers
@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("fill", [0.5, 1, 1.4, 3.7])
def test_a_table_draws_evenly_from_its_newest_rows(make_table, sampler, capacity, fill):
    table, count = make_table(capacity, sampler=sampler), math.ceil(capacity * fill)
    table.add(rows(0))
    table.extend(rows(range(1, count)))
    batch = table.sample(20 * capacity + 100)
    assert len(table) == min(count, capacity)
    assert_drawn_in_proportion(numbers_in(batch), np.arange(count) >= count - capacity)
    assert np.allclose(batch.probabilities.cpu(), 1 / len(table)) and (batch.weights == 1).all()


@replay_samplers
def test_successive_draws_are_independent(prioritized, sampler):
    table = prioritized(np.ones(7), sampler)
    numbers = np.concatenate([table.sample(3)["number"].cpu() for _ in range(2000)])
    assert_drawn_in_proportion(numbers[::2] * 7 + numbers[1::2], np.ones(49))


@pytest.mark.parametrize(
    ("alpha", "beta", "eps"), [(0.5, 1, 0), (0.6, 0.4, 0.5), (0, 1, 0), (2, 0, 1), (1, 2, 0)]
)
def test_probabilities_and_weights_follow_the_formula(prioritized, alpha, beta, eps):
    priorities = np.array([1, 4, 9, 16])
    batch = prioritized(priorities, Prioritized(alpha, beta, eps), capacity=100).sample(10_000)
    chances = (priorities + eps) ** alpha / ((priorities + eps) ** alpha).sum()
    weights = (4 * chances) ** -beta
    assert_drawn_in_proportion(numbers_in(batch), chances)
    assert by_number(batch, "probabilities") == pytest.approx(dict(enumerate(chances)), rel=1e-12)
    assert by_number(batch, "weights") == pytest.approx(dict(enumerate(weights / weights.max())))


def test_weights_are_scaled_by_the_whole_table_not_the_batch(prioritized):
    table = prioritized([1e-9, 0, *[1] * 98])
    assert table.sample(4).weights.tolist() == pytest.approx([1e-9] * 4, abs=0, rel=1e-6)
    table.add(rows(100))
    assert table.sample(4).weights.tolist() == [1] * 4


def test_sums_do_not_drift_after_huge_priorities(prioritized):
    table = prioritized(np.ones(100))
    ids = list(seen(table, "ids").values())
    for priority in (1e30, 0.1, 1e200, 1e-12):
        table.update_priorities(ids, np.full(100, priority))
    assert seen(table) == pytest.approx(dict.fromkeys(range(100), 0.01), rel=1e-12)


@replay_samplers
def test_a_seed_fixes_every_draw(make_table, sampler):
    def run(seed):
        table = make_table(10_000, sampler=sampler, seed=seed)
        table.extend(rows(range(10_000)))
        torch.rand(1), np.random.random()
        return numbers_in(table.sample(128)) + numbers_in(table.sample(128))

    assert run(1) == run(1)
    assert len(set(run(1)) & set(run(2))) < 30
    assert run(None) != run(None)


@pytest.mark.parametrize("laps", [1, 2, 5])
def test_an_update_for_an_evicted_row_is_dropped(prioritized, laps):
    table = prioritized([1], capacity=4)
    late = table.sample(1).ids
    table.extend(rows(range(1, 1 + 4 * laps)), np.ones(4 * laps))
    table.sample(4)
    table.update_priorities(late, [1000])
    assert set(seen(table).values()) == {0.25}
    table.add(rows(99))
    assert set(seen(table).values()) == {0.25}


def test_the_oldest_row_can_still_be_updated(prioritized):
    table = prioritized(np.ones(6), capacity=4)
    table.update_priorities([seen(table, "ids")[2]], [5])
    assert seen(table) == {2: 5 / 8, 3: 1 / 8, 4: 1 / 8, 5: 1 / 8}


def test_the_last_duplicate_in_an_update_wins(prioritized):
    table = prioritized([1, 1])
    ids = seen(table, "ids")
    table.update_priorities([ids[0], ids[1]] * 500, [*range(998), 3, 1])
    assert seen(table) == {0: 0.75, 1: 0.25}


@pytest.mark.parametrize(("given", "default"), [([16], 16), ([0.25, 0.01], 0.25), ([0], 1), ([1, 9, 4], 9)])
def test_a_new_row_gets_the_highest_priority_with_one_exponent(prioritized, given, default):
    table = prioritized(given, Prioritized(alpha=0.5, eps=0), capacity=8)
    table.add(rows(7))
    assert seen(table)[7] == pytest.approx(default**0.5 / np.sqrt([*given, default]).sum())


def test_the_highest_priority_is_remembered_after_it_is_lowered(prioritized):
    table = prioritized([1], capacity=2)
    for priority in (7, 1):
        table.update_priorities(table.sample(1).ids, priority)
    table.add(rows(1))
    assert seen(table) == {0: 1 / 8, 1: 7 / 8}


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.tolist,
        lambda x: x.numpy(force=True).astype(">f8"),
        lambda x: x[:, None],
        lambda x: x.repeat_interleave(2)[::2],
        torch.Tensor.bfloat16,
        torch.Tensor.int,
        torch.Tensor.requires_grad_,
        torch.Tensor.double,
        lambda x: x.numpy(force=True),
        lambda x: x.double().numpy(force=True)[:, None],
        lambda x: (-x)._neg_view(),
    ],
    ids=[
        "list",
        "big-endian",
        "column",
        "strided",
        "bfloat16",
        "integers",
        "requires grad",
        "float64",
        "array",
        "float64 column",
        "negated",
    ],
)
@pytest.mark.parametrize("listed", [list, np.array, torch.tensor, lambda ids: np.array(ids[::-1])[::-1]])
def test_priorities_may_come_in_any_form(prioritized, device, convert, listed):
    table = prioritized(convert(torch.tensor([1.0, 3.0], device=device)))
    assert seen(table) == {0: 0.25, 1: 0.75}
    ids = seen(table, "ids")
    table.update_priorities(listed([ids[1], ids[0]]), convert(torch.tensor([1.0, 3.0], device=device)))
    assert seen(table) == {0: 0.75, 1: 0.25}


def test_priorities_have_no_effect_on_a_uniform_table(prioritized):
    table = prioritized([0, 100], Uniform())
    table.update_priorities(table.sample(2).ids, [0, 7])
    assert seen(table) == {0: 0.5, 1: 0.5}


def test_min_size_holds_sampling_back_until_the_last_row(make_table):
    table = make_table(8, limiter=MinSize(5))
    table.extend(rows(range(4)))
    with pytest.raises(TimeoutError, match="needs 5"):
        table.sample(1, timeout=0)
    table.add(rows(4))
    assert set(seen(table)) == set(range(5))


def test_iterating_a_replay_table_goes_on_past_its_size(make_table):
    table = make_table(2, batch_size=3)
    table.add(rows(1))
    assert [numbers_in(batch) for _, batch in zip(range(5), table, strict=False)] == [[1, 1, 1]] * 5
