"""What must hold on every layout of ranks."""

import itertools
import math
import time

import numpy as np
import pytest
import torch
from job_episodes import Episodes, Finishing, Freshness, Pace
from job_keyed import Keyed
from job_services import Names, Weights
from job_suite import PATIENCE, PROPORTIONAL, Suite, on_ranks, table
from table.helpers import assert_drawn_in_proportion, assert_same_bits, map_leaves, numbers_in, rows

from conduit_hpc.table.ids import NUMBER_MASK

WIDE, MEGABYTE = 10_000, 1 << 18  # int32 elements
DTYPES = ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float32", "float64", "complex64"]


def approx(values):
    return pytest.approx(dict(enumerate(values)), rel=1e-5)


def shards_of(ids, shards):
    return (ids & NUMBER_MASK) % shards


class WholeRows(Suite):
    @on_ranks(table(512), table(64, PROPORTIONAL, width=WIDE))
    def test_every_clients_rows_arrive_whole_in_several_tables(me, narrow, wide):
        for number in range(me.index * 4, me.index * 4 + 4):
            narrow.add(rows(number))
            wide.extend(map_leaves(lambda x: torch.from_numpy(x).to(me.plane.device), rows([number], WIDE)))
        written = set(range(4 * len(me.everyone)))
        for one in (narrow, wide):
            me.settle(one)
            assert len(one) == len(written)
            assert set(me.pool(me.numbers(one, 40))) == written

    @on_ranks(table(6, fields={name: {"shape": [5], "dtype": name} for name in DTYPES}, batch_size=32))
    def test_every_dtype_arrives_bit_for_bit_on_the_learners_device(me, replay):
        noise = torch.randint(256, (6, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
        dtypes = {name: getattr(torch, name) for name in DTYPES}
        written = {name: noise.view(dtype)[:, :5] for name, dtype in dtypes.items()}
        written |= {"bool": noise[:, :5] > 127, "int64": torch.arange(6)[:, None].expand(6, 5)}
        if me.is_first:
            replay.extend({name: column.to(me.plane.device) for name, column in written.items()})
        me.settle(replay)
        for batch in me.batches(replay, 3):
            for name, column in written.items():
                assert_same_bits(batch[name], column[batch["int64"][:, 0].cpu()])
            labels = [batch.ids, batch.weights, batch.probabilities, batch.versions]
            assert {tensor.device for tensor in [*batch.values(), *labels]} == {me.plane.device}

    @on_ranks(table(64))
    def test_a_write_copies_its_input_and_drops_its_graph(me, replay):
        if me.is_first:
            written = map_leaves(lambda x: torch.from_numpy(x).to(me.plane.device), rows(range(4)))
            written["info"]["reward"].requires_grad_()
            replay.extend(written)
            map_leaves(lambda tensor: tensor.detach().fill_(77), written)
        me.settle(replay)
        for batch in me.batches(replay, 2):
            assert max(numbers_in(batch)) < 4 and not batch["info"]["reward"].requires_grad

    @on_ranks(table(8, batch_size=2, width=MEGABYTE))
    def test_rows_are_not_torn_while_all_write_and_read_at_full_speed(me, replay):
        for step in range(20):
            replay.add(rows(me.index * 100 + step, MEGABYTE), timeout=PATIENCE)
            assert all(number % 100 < 20 for number in me.numbers(replay, 1))

    @on_ranks(table(1000, batch_size=16))
    def test_nothing_that_a_learner_keeps_is_overwritten(me, replay):
        me.fill(replay, range(1000))
        aliases = [lambda t: t, lambda t: t[1:3], lambda t: t.numpy(force=True), lambda t: t.detach().T]
        for alias in aliases:
            kept = []
            for batch in me.batches(replay, 16):
                kept.append((held := alias(batch["obs"]), held.tolist(), batch.ids, batch.ids.tolist()))
            assert all(held.tolist() == was and ids.tolist() == named for held, was, ids, named in kept)

    @on_ranks(table(16))
    def test_changing_a_batch_changes_no_later_one(me, replay):
        me.fill(replay, range(16))
        for batch in me.batches(replay, 30):
            assert len(numbers_in(batch)) == 8 and not batch["info"]["reward"].requires_grad
            batch["obs"].zero_().unsqueeze_(0)
            batch["info"]["reward"].requires_grad_()

    @on_ranks(table(16, PROPORTIONAL), table(16, PROPORTIONAL))
    def test_bad_input_is_refused_by_name_and_changes_nothing(me, replay, other):
        me.fill(replay, range(2))
        me.fill(other, range(2))
        ids, foreign = (list(me.labels(one, 4, "ids").values()) for one in (replay, other))
        row, error = rows(5), (ValueError, TypeError)
        for name, bad in [
            ("obs", row | {"obs": np.zeros(4, np.int32)}),
            ("obs", row | {"obs": np.zeros(3)}),
            ("obs", row | {"obs": np.full(3, 2**40)}),
            ("extra", row | {"extra": 1}),
            ("number", {key: value for key, value in row.items() if key != "number"}),
        ]:
            with pytest.raises(error, match=name):
                replay.add(bad)
        for bad in (-1.0, math.nan, math.inf):
            with pytest.raises(ValueError, match="priorit"):
                replay.extend(rows([6, 7]), [5.0, bad])
            with pytest.raises(ValueError, match="priorit"):
                replay.update_priorities(ids, [5.0, bad])
        with pytest.raises(ValueError, match="ids"):
            replay.update_priorities([ids[0], foreign[0]], [5.0, 5.0])
        with pytest.raises(ValueError if me.is_learner else TypeError, match=r"batch_size|only learners"):
            replay.sample(7)
        me.settle(replay)
        assert len(replay) == 2 and me.labels(replay, 4, "probabilities") == approx([0.5, 0.5])


class Draws(Suite):
    @on_ranks(table(900, batch_size=64))
    def test_uniform_draws_are_uniform_over_shards_of_unequal_size(me, replay):
        me.fill(replay, range(50))
        assert_drawn_in_proportion(me.pool(me.numbers(replay, 40)), [1] * 50)
        assert me.labels(replay, 20, "probabilities") == approx([1 / 50] * 50)

    @on_ranks(table(4, PROPORTIONAL, 32))
    def test_shards_of_unequal_mass_and_learners_of_unequal_speed_pool_to_one_table(me, replay):
        me.fill(replay, range(4))
        ids = np.array(list(me.labels(replay, 4, "ids").values()))
        masses = np.full(4, 9.0)
        masses[np.argsort(shards_of(ids, me.suite.owners))[:2]] = 1
        if me.is_last:
            replay.update_priorities(ids, masses)
        me.settle(replay)
        numbers = []
        for batch in me.batches(replay, 60):
            numbers += numbers_in(batch)
            assert batch.probabilities.tolist() == pytest.approx(masses[numbers[-32:]] / 20)
            time.sleep(0.005 * me.is_last)
        assert_drawn_in_proportion(me.pool(numbers), masses)

    @on_ranks(table(8, PROPORTIONAL, 64), table(3, PROPORTIONAL, 64))
    def test_rows_are_drawn_by_their_mass_and_never_without_any(me, *tables):
        for replay, masses in zip(tables, ([0, 0.1, 0, 0.2, 0.3], [1, 1, 98]), strict=True):
            me.fill(replay, range(len(masses)), masses)
            assert_drawn_in_proportion(me.pool(me.numbers(replay, 30)), masses)
            assert all(0 < weight <= 1 for weight in me.labels(replay, 4, "weights").values())

    @on_ranks(table(4, PROPORTIONAL | {"alpha": 0.5}, 64))
    def test_probabilities_and_weights_are_those_of_the_whole_table(me, replay):
        me.fill(replay, range(4), [1, 4, 9, 16])
        assert me.labels(replay, 4, "probabilities") == approx([0.1, 0.2, 0.3, 0.4])
        assert me.labels(replay, 4, "weights") == approx([1, 1 / 2, 1 / 3, 1 / 4])

    @on_ranks(table(10_000, batch_size=256))
    def test_no_two_batches_share_a_random_stream(me, replay):
        me.fill(replay, range(10_000))
        batches = me.pool(set(numbers_in(batch)) for batch in me.batches(replay, 3))
        assert max(len(one & other) for one, other in itertools.combinations(batches, 2)) < 40

    @on_ranks(table(64, limiter={"kind": "min_size", "n": 10}), table(8, PROPORTIONAL))
    def test_sampling_waits_for_enough_rows_and_for_some_mass(me, limited, weightless):
        for replay, priorities, reason in (limited, None, "needs 10"), (weightless, [0] * 9, "zero priority"):
            me.fill(replay, range(9), priorities)
            if me.is_learner:
                with pytest.raises(TimeoutError, match=reason):
                    replay.sample(timeout=0.1)
            me.share()
            me.fill(replay, [9], priorities and [1])
            assert 9 in me.pool(me.numbers(replay, 20))


class Priorities(Suite):
    @on_ranks(table(4, PROPORTIONAL, 32))
    def test_an_update_for_an_evicted_row_is_dropped(me, replay):
        me.fill(replay, [0], [1])
        old = me.labels(replay, 1, "ids")[0]
        me.fill(replay, range(1, 13), [1] * 12)
        assert old not in me.labels(replay, 4, "ids").values()
        replay.update_priorities([old], [1000])
        me.settle(replay)
        assert list(me.labels(replay, 4, "probabilities").values()) == [0.25] * 4

    @on_ranks(table(6, PROPORTIONAL, 64))
    def test_the_last_duplicate_wins_even_in_a_very_long_update(me, replay):
        me.fill(replay, range(6))
        ids = list(me.labels(replay, 4, "ids").values())
        if me.is_first:
            replay.update_priorities(ids * 20_001, [50] * 120_000 + [1, 2, 3, 4, 5, 6])
        me.settle(replay)
        assert me.labels(replay, 8, "probabilities") == approx(np.arange(1, 7) / 21)

    @on_ranks(table(6, PROPORTIONAL | {"alpha": 0.5}, 64))
    def test_a_new_row_gets_the_highest_priority_of_any_shard(me, replay):
        me.fill(replay, [0], [16])
        if me.is_last:
            replay.extend(rows(range(1, 6)))
        me.settle(replay)
        assert me.labels(replay, 4, "probabilities") == approx([1 / 6] * 6)

    @on_ranks(table(600, PROPORTIONAL, 512))
    def test_a_new_row_gets_the_priority_that_its_writer_has_just_given_another(me, replay):
        for pair in range(100 * me.is_first):
            replay.add(rows(2 * pair), 100 + pair)
            replay.add(rows(2 * pair + 1))
        me.settle(replay)
        masses = 100 + np.arange(200) // 2
        assert me.labels(replay, 12, "probabilities") == approx(masses / masses.sum())

    @on_ranks(table(6, PROPORTIONAL, 32))
    def test_the_batch_after_a_flush_is_drawn_after_the_updates(me, replay):
        me.fill(replay, range(6))
        ids = list(me.labels(replay, 8, "ids").values())
        for only in list(range(6)) * 2:
            if me.is_last:
                replay.update_priorities(ids, np.eye(6)[only])
                replay.flush(timeout=PATIENCE)
            numbers = me.numbers(replay, 1)
            assert not me.is_last or set(numbers) == {only}

    @on_ranks(table(6, PROPORTIONAL, 32))
    def test_an_update_takes_effect_within_the_prefetch_depth(me, replay):
        me.fill(replay, range(6))
        ids = list(me.labels(replay, 8, "ids").values())
        for only in range(6):
            if me.is_last:
                replay.update_priorities(ids, np.eye(6)[only])
            numbers = me.numbers(replay, me.suite.prefetch + 1)
            assert not me.is_last or set(numbers[-32:]) == {only}


class Capacity(Suite):
    @on_ranks(table(192, batch_size=512))
    def test_a_table_holds_its_newest_rows_to_within_a_segment_a_shard(me, replay):
        me.fill(replay, range(700))
        held = set(me.pool(me.numbers(replay, 10)))
        assert len(replay) == len(held) == 192 and 699 in held
        assert len(held - set(range(700 - 192, 700))) <= (192 // 16 if me.suite.owners > 1 else 0)

    @on_ranks(table(1), table(2, PROPORTIONAL), table(5, PROPORTIONAL))
    def test_tiny_tables_fill_exactly_even_with_fewer_rows_than_owners(me, *tables):
        for replay in tables:
            me.fill(replay, range(replay.capacity))
            assert set(me.pool(me.numbers(replay, 12))) == set(range(replay.capacity))
            me.fill(replay, range(100, 120))
            held = set(me.pool(me.numbers(replay, 12)))
            assert len(replay) == len(held) == replay.capacity and min(held) >= 100 and 119 in held


def assert_each_once_and_in_order(batches_by_learner, counts):
    """Writer `w` sent `counts[w]` numbers from `10_000 * w` on. A step's batches are read by rank."""
    numbers = [n for step in zip(*batches_by_learner, strict=True) for batch in step for n in batch]
    assert len(numbers) == sum(counts)
    for writer, count in enumerate(counts):
        assert [n % 10_000 for n in numbers if n // 10_000 == writer] == list(range(count))


class Queues(Suite):
    @on_ranks(table(8, "fifo", 2), table(24, "fifo", 4, WIDE))
    def test_a_queue_delivers_each_row_once_and_each_writers_in_order(me, *queues):
        for queue, width, count in zip(queues, (3, WIDE), (240, 48), strict=True):
            numbers = np.arange(count) + 10_000 * me.index
            writers = me.suite.actors or me.suite.learners
            steps, batches = count * writers // (queue.batch_size * me.suite.learners), []
            for part in np.split(numbers, 8 if me.suite.actors else steps):
                if me.index < writers:
                    queue.extend(rows(part, width), timeout=PATIENCE)
                batches += map(numbers_in, me.batches(queue, 0 if me.suite.actors else 1))
            batches += map(numbers_in, me.batches(queue, steps - len(batches)))
            assert_each_once_and_in_order(me.among_learners(batches), [count] * writers)
            me.settle(queue)
            assert len(queue) == 0

    @on_ranks(table(8, "fifo", 2))
    def test_a_full_queue_times_out_and_loses_nothing(me, queue):
        me.fill(queue, range(8))
        written = 8
        if me.is_first:
            with pytest.raises(TimeoutError, match="8 of 8 rows"):
                while written < 100:
                    queue.add(rows(written), timeout=0.1)
                    written += 1
            with pytest.raises(TimeoutError):
                queue.extend(rows([200, 201]), timeout=0)
        written = me.share(written)[0]
        assert len(queue) == 8
        yield
        assert_each_once_and_in_order(me.share([numbers_in(batch) for batch in queue]), [written])

    @on_ranks(*[table(32, "fifo", 4)] * 4)
    def test_a_queues_last_step_is_split_evenly_and_iteration_ends(me, *queues):
        step = 4 * me.suite.learners
        counts = [0, 2 * step, 2 * step + 1, 3 * step - 1]
        for queue, count in zip(queues, counts, strict=True):
            me.fill(queue, range(count))
        yield
        for queue, count in zip(queues, counts, strict=True):
            batches = me.share([numbers_in(batch) for batch in queue])
            assert_each_once_and_in_order(batches, [count])
            sizes = np.array([[len(batch) for batch in mine] for mine in batches])
            assert sizes.shape[1] == math.ceil(count / step) and (sizes[:, :-1] == 4).all()
            assert (np.ptp(sizes, axis=0) <= 1).all()
            with pytest.raises(EOFError):
                queue.sample()


class DataPath(
    WholeRows,
    Draws,
    Priorities,
    Capacity,
    Queues,
    Episodes,
    Freshness,
    Pace,
    Finishing,
    Weights,
    Names,
    Keyed,
):
    prefetch = 5  # the most that a prioritized table gets by default
