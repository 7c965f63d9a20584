"""Episodes, epochs, limiters and finished batches, on every layout of ranks."""

import itertools
import time

import numpy as np
import pytest
import torch
from job_services import pull, push
from job_suite import PROPORTIONAL, Suite, apart, on_ranks, table
from table.episodes import Diary, Playwright, step_fields
from table.helpers import assert_drawn_in_proportion, numbers_in, rows
from table.test_table_finishing import FIELDS, exact_ragged_row, ragged_numbers, ragged_rows

from conduit_hpc import Sequences, Transitions

VIEWS = {
    Transitions(3, 0.5): {"kind": "transitions", "n_step": 3, "gamma": 0.5},
    Transitions(2, 0.9, 3): {"kind": "transitions", "n_step": 2, "gamma": 0.9, "frame_stack": 3},
    Sequences(5, 2): {"kind": "sequences", "length": 5, "stride": 2},
}
RUNS = [  # view, sampler, ragged, capacity, mean length of an episode
    (view, sampler, ragged, capacity, length)
    for view, (sampler, ragged, capacity, length) in zip(
        [*VIEWS] * 2,
        [
            ("uniform", False, 3000, 1000),
            (PROPORTIONAL, True, 3000, 8),
            ("uniform", True, 240, 20),
            (PROPORTIONAL, False, 240, 3),
            ("uniform", False, 240, 1000),
            (PROPORTIONAL, False, 3000, 1000),
        ],
        strict=True,
    )
]
WEIGHTS = {"w": torch.ones(1)}


def episodes(view, sampler="uniform", ragged=False, capacity=600, batch_size=128, **more):
    return table(capacity, sampler, batch_size, view=VIEWS[view], fields=step_fields(ragged), **more)


def cast(me, replay, diary, writers, **options):
    """A playwright for each client that writes. Only this client's has a writer; all keep one diary."""
    return [
        Playwright(
            diary,
            replay.writer(envs) if client == me.index else None,
            envs,
            itertools.count(1 + 50_000 * client),
            client,
            **options,
        )
        for client, envs in zip(writers, itertools.cycle([2, None]))
    ]


class Episodes(Suite):
    @apart
    @on_ranks(*(episodes(view, *settings) for view, *settings, _ in RUNS))
    def test_random_episodes_agree_with_the_model_across_shards(me, *tables):
        for run, (replay, (view, sampler, ragged, capacity, length)) in enumerate(
            zip(tables, RUNS, strict=True)
        ):
            diary, written = Diary(view), []
            writers = me.everyone if run % 2 else me.everyone[:1]
            playwrights = cast(me, replay, diary, writers, ragged=ragged, mean_length=length)
            while len(written) < min(4 * capacity, 1000):
                for _ in range(12):
                    written += [number for playwright in playwrights for number in playwright.step()]
                me.settle(replay)
                for batch in me.batches(replay, 1):
                    diary.check(batch)
                me.share()
            drawn = me.pool(number for batch in me.batches(replay, 40) for number in diary.check(batch))
            complete = [number for number in written if diary.is_complete(number)]
            if len(written) < capacity / 2:
                assert len(replay) == len(written)
                weighs = sampler != "uniform"
                masses = dict.fromkeys(range(max(written) + 1), 0) | {n: 1 + n % 3 * weighs for n in complete}
                assert_drawn_in_proportion(drawn, list(masses.values()))
            else:
                assert 0.6 * capacity <= len(replay) <= capacity
                assert (
                    set(complete) & set(written[-capacity // 8 :])
                    <= set(drawn)
                    <= set(written[-3 * capacity :])
                )

    @apart
    def test_a_lone_endless_episode_fills_every_shard(self, job):
        held = self.traffic(job, "test_random_episodes_agree_with_the_model_across_shards", "rows", 4)
        assert min(held) > 0.6 * max(held)

    @apart
    def test_the_job_of_random_episodes_ends_cleanly(self, job):
        assert job.succeed().process.returncode == 0

    @on_ranks(table(99, batch_size=64, view=VIEWS[Transitions(3, 0.5)], fields=None, env="CartPole-v1"))
    def test_env_derives_the_fields_and_a_flush_does_not_split_an_episode(me, replay):
        writer = replay.writer()
        for number, reward in enumerate([1, 2, 4, 8, 16, 32] * me.is_first):
            writer.add({"obs": np.full(4, number), "action": 1, "reward": reward})
            replay.flush()
        me.settle(replay)
        for batch in me.batches(replay, 1):
            got = zip(*(batch[name].reshape(64, -1)[:, 0].tolist() for name in batch), strict=True)
            assert set(got) == {(0, 1, 3, 3, 0.125), (1, 1, 6, 4, 0.125), (2, 1, 12, 5, 0.125)}


def epochs(n, capacity=100, batch_size=10, **more):
    return table(capacity, {"kind": "epochs", "n": n}, batch_size, **more)


def generation(me, replay):
    """Each step's numbers, over all learners."""
    mine = [numbers_in(batch) for batch in replay] if me.is_learner else []
    return [[n for batch in step for n in batch] for step in zip(*me.among_learners(mine), strict=True)]


class Freshness(Suite):
    @on_ranks(epochs(1), epochs(3, 103))
    def test_a_generation_has_each_row_once_an_epoch_and_none_of_the_next(me, *tables):
        for replay, first in itertools.product(tables, (0, 1000)):
            numbers, step = list(range(first, first + replay.capacity)), 10 * me.suite.learners
            pull(me, {}, push(me, WEIGHTS))
            replay.extend(rows(numbers[me.index :: len(me.everyone)]))
            steps = generation(me, replay)
            whole, rest = divmod(replay.capacity, step)
            assert list(map(len, steps)) == ([step] * whole + [rest] * (rest > 0)) * replay.sampler.n
            orders = np.concatenate(steps).reshape(replay.sampler.n, -1)
            assert (np.sort(orders) == numbers).all() and len({*map(tuple, orders), tuple(numbers)}) > len(
                orders
            )

    @on_ranks(epochs(4, 60))
    def test_leaving_early_discards_the_rest_and_rows_of_an_old_policy_are_dropped(me, replay):
        pull(me, {}, push(me, WEIGHTS))
        me.fill(replay, range(60))
        if me.is_first:
            replay.extend(rows(range(60, 100)))  # These wait, and are stale by their turn.
        for _ in replay if me.is_learner else ():
            break
        pull(me, {}, push(me, WEIGHTS))
        me.fill(replay, range(100, 160))
        assert set(np.concatenate(generation(me, replay))) == set(range(100, 160)) and replay.dropped == 40

    @on_ranks(table(64, max_staleness=1), table(64, PROPORTIONAL, max_staleness=1))
    def test_no_stale_row_is_delivered_even_from_a_prefetched_batch(me, *tables):
        for number in range(6):
            version = push(me, WEIGHTS)
            for replay in tables:
                for batch in me.batches(replay, number > 0):
                    assert set(numbers_in(batch)) == {number - 1} and set(batch.versions.tolist()) == {
                        version - 1
                    }
            me.share()
            pull(me, {}, version)
            for replay in tables:
                me.fill(replay, [number])
                assert set(me.pool(me.numbers(replay, 5))) == {max(number - 1, 0), number}
                assert (len(replay), replay.dropped) == (min(number + 1, 2), max(number - 1, 0))

    @on_ranks(table(48, "fifo", 3, max_staleness=1))
    def test_a_queue_drops_its_stale_rows_and_keeps_the_order_of_the_rest(me, queue):
        version = push(me, WEIGHTS)
        for number in range(48 * me.is_first):
            queue.add(rows(number), version=version + number % 2)
        me.settle(queue)
        first = me.among_learners(me.numbers(queue, 1))
        step = 3 * me.suite.learners
        assert np.ravel(first).tolist() == list(range(step))
        push(me, WEIGHTS), push(me, WEIGHTS)
        later = [np.ravel(me.among_learners(me.numbers(queue, 1))).tolist() for _ in range(2)]
        assert later[0] + later[1] == [n for n in range(step, 48) if n % 2][: 2 * step]
        assert queue.dropped == (48 - step) // 2


PACE = {"kind": "samples_per_insert", "ratio": 4, "min_size": 20, "tolerance": 32}


class Pace(Suite):
    @on_ranks(table(1000, limiter=PACE))
    def test_the_limiter_is_one_budget_that_counts_prefetch(me, replay):
        written = taken = 0
        for _ in range(3):
            with pytest.raises(TimeoutError, match="SamplesPerInsert"):
                while True:
                    replay.add(rows(1), timeout=0.3)
                    written += 1
            everyone, sampled = sum(me.share(written)), 8 * sum(me.share(taken))
            prefetched = 8 * 8 * me.suite.learners * (sampled > 0)
            assert 20 + (sampled + 32) // 4 <= len(replay) <= 20 + (sampled + prefetched + 32) // 4
            assert everyone - len(replay) <= 8 * len(me.everyone)
            me.share()
            allowed = ((everyone - 20) * 4 + 32) // (8 * me.suite.learners)
            taken += len(list(me.batches(replay, allowed - taken)))
            if me.is_learner:
                with pytest.raises(TimeoutError):
                    replay.sample(timeout=0.2)
            me.share()

    @on_ranks(episodes(Transitions(2, 0.9, 3), PROPORTIONAL, batch_size=8, limiter=PACE | {"min_size": 1}))
    def test_a_limiter_paces_episodes_and_iteration_ends_with_the_writers(me, replay):
        if not me.suite.actors:
            return
        diary = Diary(Transitions(2, 0.9, 3))
        (playwright,) = cast(me, replay, diary, [0], mean_length=20)
        written = sum(len(playwright.step()) for _ in range(150))
        taken = [
            diary.check(batch) for batch in me.batches(replay, written * 4 // (8 * me.suite.learners) - 2)
        ]
        yield
        taken += map(diary.check, replay)
        assert len(taken) == ((written - 1) * 4 + 32) // (8 * me.suite.learners)


def brighten(batch):
    return {"bright": batch["obs"].T / 2, "info": {"ids": batch.ids, "number": batch["number"]}}


def count_tokens(batch):
    return batch | {"count": batch.lengths["text.tokens"].sum()}


class Finishing(Suite):
    @on_ranks(
        table(40, fields=FIELDS), table(24, "fifo", 4, fields=FIELDS, transform="job_episodes:count_tokens")
    )
    def test_ragged_rows_cross_shards_and_are_padded_to_the_longest(me, replay, queue):
        for first in range(0, 150, 15):
            if me.is_last:
                replay.extend(ragged_rows(range(first, first + 9)))
                for number in range(first + 9, first + 15):
                    replay.add(exact_ragged_row(number))
            me.settle(replay)
            assert all(min(ragged_numbers(batch)) >= first - 40 for batch in me.batches(replay, 3))
            me.share()
        if me.is_first:
            queue.extend(ragged_rows(range(5)))
            for number in range(5, 17):
                queue.add(exact_ragged_row(number))
        yield
        numbers = []
        for batch in queue:
            numbers += ragged_numbers(batch)
            assert batch["count"].item() == sum(batch.lengths["text.tokens"].tolist())
        assert sorted(me.pool(numbers)) == list(range(17))

    @on_ranks(table(40, transform="job_episodes.brighten"))
    def test_the_owner_transforms_each_batch(me, replay):
        me.fill(replay, range(40))
        kept = list(me.batches(replay, 20))
        for batch in kept:
            want = (batch["info"]["number"] + torch.arange(3, device=me.plane.device)[:, None]) / 2
            assert torch.equal(batch["bright"], want) and torch.equal(batch["info"]["ids"], batch.ids)
        assert len(set(me.pool(n for batch in kept for n in batch["info"]["number"].tolist()))) > 30


class Independent(Suite):
    def settings(self):
        return {"learners_with": {"independent": True}}

    @on_ranks(table(60, PROPORTIONAL, 32))
    def test_each_learner_draws_from_the_whole_table_at_its_own_pace(me, replay):
        me.fill(replay, range(60), np.arange(60) % 5)
        for learner in range(me.suite.learners):
            if me.is_learner and me.plane.rank == learner:
                assert_drawn_in_proportion(me.numbers(replay, 60 + 20 * learner), np.arange(60) % 5)
            me.share()

    @on_ranks(table(1000, limiter=PACE))
    def test_one_learner_may_use_the_whole_budget(me, replay):
        me.fill(replay, range(28))
        if me.is_last:
            assert len(list(me.batches(replay, 8))) == 8
            with pytest.raises(TimeoutError):
                replay.sample(timeout=0.2)

    @on_ranks(table(256, "fifo", 4))
    def test_learners_share_a_queue_by_their_speed_and_lose_nothing(me, queue):
        me.fill(queue, range(201))
        yield
        numbers = []
        for batch in queue:
            numbers += numbers_in(batch)
            time.sleep(0.1 * me.plane.rank)
        assert sorted(me.pool(numbers)) == list(range(201)) and (len(numbers) > 100) == (me.plane.rank == 0)
