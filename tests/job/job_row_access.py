"""`get`, `update`, `scan` and `clear` in a job, and a queue's groups."""

import itertools

import numpy as np
import pytest
from job_episodes import PACE, VIEWS, cast, episodes, epochs
from job_suite import PROPORTIONAL, Suite, on_ranks, table
from table.episodes import Diary
from table.helpers import numbers_in, rows
from table.test_table_finishing import FIELDS, ragged_numbers, ragged_rows

from conduit_hpc import Transitions

MEGABYTE = 1 << 18  # int32 elements


def scan_ids(replay, get_numbers=numbers_in):
    """Return each stored row's id, by its number."""
    pairs = [
        pair for batch in replay.scan(7) for pair in zip(get_numbers(batch), batch.ids.tolist(), strict=True)
    ]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def get_actions(batch):
    return batch["action"].tolist()


class Groups(Suite):
    @on_ranks(table(37, "fifo", 8), table(19, "fifo", 5, max_staleness=10**6), table(41, "fifo", 20, 60_000))
    def test_the_rows_of_one_extend_are_adjacent_in_a_queue(client, *queues):
        for queue, width, step_count in zip(queues, (3, 3, 60_000), (40, 40, 3), strict=True):
            row_count = step_count * queue.batch_size * client.suite.learners  # for each actor
            random, groups, start = np.random.default_rng(client.index), [], 0
            while start < row_count and not client.is_learner:
                stop = min(start + int(random.integers(1, queue.batch_size + 1)), row_count)
                groups.append([10_000 * client.index + number for number in range(start, stop)])
                queue.extend(rows(groups[-1], width))
                start = stop
            batches = [numbers_in(batch) for batch in client.batches(queue, step_count * client.suite.actors)]
            order = np.array(client.among_learners(batches)).transpose(1, 0, 2).ravel().tolist()
            for group in groups:
                first = order.index(group[0])
                assert order[first : first + len(group)] == group


class RowAccess(Suite):
    @on_ranks(table(60), table(60, PROPORTIONAL), table(60, "fifo"), epochs(1, 60), table(60, limiter=PACE))
    def test_every_client_reads_and_updates_rows_of_every_shard(client, *tables):
        for replay in tables:
            if client.is_first:
                replay.extend(rows(range(25)))
                assert sorted(scan_ids(replay)) == list(range(25))  # without a flush
            client.share()
            ids = scan_ids(replay)
            numbers = [24, 0, 13, 0, 7]
            batch = replay.get([-1, *(ids[number] for number in numbers)])
            assert numbers_in(batch) == numbers and batch.ids.tolist() == [ids[number] for number in numbers]
            assert batch["obs"].device.type == (client.plane.device.type if client.is_learner else "cpu")
            assert list(replay.get([ids[3]], fields=["obs"])) == ["obs"] and not numbers_in(replay.get([-1]))
            client.share()
            own_numbers = range(client.index, 25, len(client.everyone))
            replay.update([ids[number] for number in own_numbers], rows([100 + n for n in own_numbers]))
            client.share()
            assert scan_ids(replay) == {100 + number: row_id for number, row_id in ids.items()}
            assert len(replay) == 25

    @on_ranks(table(30, fields=FIELDS))
    def test_ragged_rows_are_reordered_and_resized_and_evicted_ones_skipped(client, replay):
        if not client.is_last:
            return
        replay.extend(ragged_rows(range(30)))
        ids = scan_ids(replay, ragged_numbers)
        numbers = np.random.default_rng(0).permutation(30).tolist()
        shuffled_ids = [ids[number] for number in numbers]
        assert ragged_numbers(replay.get(shuffled_ids)) == numbers
        replay.update(shuffled_ids, ragged_rows(range(31, 61)))
        assert ragged_numbers(replay.get(shuffled_ids)) == list(range(31, 61))
        replay.extend(ragged_rows(range(100, 190)))
        replay.update(shuffled_ids, ragged_rows(range(30)))
        assert not ragged_numbers(replay.get(shuffled_ids)) and min(scan_ids(replay, ragged_numbers)) >= 100

    @on_ranks(table(20, batch_size=1, width=MEGABYTE))
    def test_no_reader_sees_a_part_of_an_update_that_takes_several_messages(client, replay):
        client.fill(replay, [0] * 20, width=MEGABYTE)
        ids = client.share([row_id for batch in replay.scan(20) for row_id in batch.ids.tolist()])[0]
        for number in range(1, 4):
            if client.is_first:
                replay.update(ids, rows([number] * 20, MEGABYTE))
            elif client.is_last:
                numbers = numbers_in(replay.get(ids))
                assert len(numbers) == 20 and len(set(numbers)) == 1

    @on_ranks(table(16), epochs(3, 24, 4))
    def test_the_callers_next_batch_has_its_update(client, replay, generations):
        client.fill(replay, range(16))
        ids = list(scan_ids(replay).values())
        for number in range(100, 104):
            client.share()
            if client.is_last:
                replay.update(ids, rows([number] * 16))
            numbers = client.numbers(replay, 2)
            assert not client.is_last or set(numbers) == {number}
        client.fill(generations, range(24))
        ids = list(scan_ids(generations).values())
        client.share()
        for index, batch in enumerate(generations if client.is_learner else ()):
            if client.is_last:
                assert not index or set(numbers_in(batch)) == {100 + index - 1}
                generations.update(ids, rows([100 + index] * 24))
                if index == 1:
                    assert numbers_in(generations.get(batch.ids)) == [101] * 4

    @on_ranks(table(50), table(50, PROPORTIONAL))
    def test_clear_removes_prefetched_rows_and_the_shards_fill_again(client, *tables):
        for replay, (first, row_count) in itertools.product(
            tables, [(0, 9), (100, 50), (200, 131), (400, 50)]
        ):
            client.fill(replay, range(first, first + row_count))
            ids = scan_ids(replay)
            assert len(replay) == len(ids) == min(row_count, 50)
            assert set(client.numbers(replay, 3)) <= set(ids) and min(ids) >= first
            client.share()
            if client.is_first:
                replay.clear()
            client.share()
            assert not len(replay) and not scan_ids(replay) and not numbers_in(replay.get(list(ids.values())))
            if client.is_learner:
                with pytest.raises(TimeoutError):
                    replay.sample(timeout=0.02)
            client.share()

    @on_ranks(table(24, "fifo", 2))
    def test_learners_take_equally_many_batches_of_a_queue_across_a_clear(client, queue):
        learner_count = client.suite.learners
        if client.is_first:
            queue.extend(rows(range(40)))  # Some of them stay in the inbox.
        count = len(list(client.batches(queue, 1)))
        client.share()
        if client.is_last:
            queue.clear()
        client.share()
        client.fill(queue, range(100, 100 + 8 * learner_count))
        yield
        batches = [numbers_in(batch) for batch in queue]
        assert client.share(count + len(batches)) == [5] * learner_count
        assert sorted(client.pool(itertools.chain(*batches))) == list(range(100, 100 + 8 * learner_count))

    @on_ranks(table(64, "fifo", 2))
    def test_a_learner_that_is_behind_at_a_clear_catches_up(client, queue):
        client.fill(queue, range(64))
        count = len(list(client.batches(queue, 1)))
        if client.is_last:  # It takes a batch that the others have only prefetched.
            count += len(list(client.batches(queue, 1)))
            queue.clear()
        client.share()
        client.fill(queue, range(100, 121))
        yield
        batches = [numbers_in(batch) for batch in queue]
        assert len(set(client.share(count + len(batches)))) == 1
        assert sorted(client.pool(itertools.chain(*batches))) == list(range(100, 121))

    @on_ranks(epochs(2, 24, 2), epochs(20, 24, 2))
    def test_clear_ends_a_generation_after_the_same_minibatch_for_all_learners(client, *tables):
        for replay in tables:
            client.fill(replay, range(24))
            iterator = iter(replay) if client.is_learner else iter(())
            count = len(list(itertools.islice(iterator, 1 + client.is_last)))
            client.share()
            if client.is_first:
                replay.clear()
            client.share()
            remaining_batches = [numbers_in(batch) for batch in iterator]
            assert not any(remaining_batches)
            assert set(client.among_learners(count + len(remaining_batches))) == {2}
            client.fill(replay, range(100, 124))
            numbers = (
                [number for batch in replay for number in numbers_in(batch)] if client.is_learner else []
            )
            assert sorted(client.pool(numbers)) == sorted([*range(100, 124)] * replay.sampler.n)

    @on_ranks(*(episodes(view, capacity=240, batch_size=64) for view in VIEWS))
    def test_no_window_reaches_a_cleared_step(client, *tables):
        for replay, view in zip(tables, VIEWS, strict=True):
            diary = Diary(view)
            (playwright,) = cast(client, replay, diary, [0], mean_length=40)
            for _ in range(2):
                written = [number for _ in range(90) for number in playwright.step()]
                client.settle(replay)
                assert sorted(scan_ids(replay, get_actions)) == written
                for batch in client.batches(replay, 3):
                    assert all(diary.is_complete(number, written[0]) for number in diary.check(batch))
                client.share()
                if client.is_last:
                    replay.clear()
                client.share()

    @on_ranks(episodes(Transitions(3, 0.5), capacity=90, batch_size=64))
    def test_an_update_of_steps_reaches_every_window_or_is_rejected(client, replay):
        if client.is_first:
            (playwright,) = cast(client, replay, Diary(Transitions(3, 0.5)), [0], mean_length=40)
            for _ in range(40):
                playwright.step()
            ids = list(scan_ids(replay, get_actions).values())
            if client.suite.owners > 1:
                with pytest.raises(ValueError, match="copies on other shards"):
                    replay.update(ids, {"reward": np.zeros(len(ids), np.float32)})
            else:
                replay.update(ids, {"reward": np.zeros(len(ids), np.float32)})
        client.share()
        for batch in client.batches(replay, 2):
            assert bool(batch["reward"].any()) == (client.suite.owners > 1)
