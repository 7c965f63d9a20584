"""A job's tables under interrupts, forks and torch's thread-local modes."""

import itertools
import os
import time
from functools import partial

import numpy as np
import pytest
import torch
from interrupts import interrupt_at
from job_episodes import PACE, VIEWS, episodes, epochs
from job_row_access import get_actions, scan_ids
from job_suite import PATIENCE, PROPORTIONAL, Suite, on_ranks, table
from table.episodes import FINAL_OFFSET, Diary, observations, steps
from table.helpers import numbers_in, rows
from table.test_table_finishing import FIELDS, exact_ragged_row, ragged_numbers, ragged_rows

from conduit_hpc import Transitions


def call_with_interrupt(call, random):
    """Return the result in a list, which is empty after an interrupt, and the interrupt's location."""
    results = []
    with interrupt_at(int(random.integers(random.choice([40, 150, 600, 5000])))) as tracer:
        results.append(call())
    return results, tracer.location


def iterate_until_end(queue, random):
    """Sample under interrupts. Yield None for a batch that was lost while the call returned."""
    while True:
        taken_count = queue.taken
        try:
            batches, location = call_with_interrupt(queue.sample, random)
        except EOFError:
            return
        yield from batches
        if not batches and queue.taken > taken_count:
            assert location.endswith("(return)")
            yield None


def run_in_child(action):
    """Start `action` in a forked child, and return a function that tells whether it succeeded."""
    if not (pid := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return lambda: os.waitpid(pid, 0)[1] == 0


class Interrupts(Suite):
    @on_ranks(table(3000, fields=FIELDS), table(11, "fifo", 4, fields=FIELDS))
    def test_an_interrupted_write_is_applied_entirely_or_not_at_all(client, replay, queue):
        if not client.is_first:
            return
        random, numbers = np.random.default_rng(0), itertools.count()
        for target, round_count in (replay, 100), (queue, 150):
            stored_numbers = set()
            for _ in range(round_count):
                group = list(itertools.islice(numbers, random.integers(1, 5)))
                write = partial(target.extend, ragged_rows(group))
                if len(group) == 1:
                    write = partial(target.add, exact_ragged_row(group[0]))
                results, _ = call_with_interrupt(write, random)
                new_numbers = {
                    n for batch in target.scan(500) for n in ragged_numbers(batch)
                } - stored_numbers
                assert new_numbers == set(group) or not (new_numbers or results)
                stored_numbers |= new_numbers
                if len(target) > target.capacity - 4:
                    target.clear()

    @on_ranks(*(episodes(view, PROPORTIONAL, True, 3000) for view in VIEWS))
    def test_an_interrupted_step_leaves_the_episodes_consistent(client, *tables):
        for seed, (replay, view) in enumerate(zip(tables, VIEWS, strict=True)):
            diary, random = Diary(view), np.random.default_rng(seed)
            writer = replay.writer()
            for number in range(1, 61 * client.is_first):
                is_last = bool(random.random() < 0.3)
                final_obs = observations(FINAL_OFFSET + number, True)
                add_step = partial(writer.add, steps(number, True), False, is_last, final_obs)
                inserted_count = replay.inserted
                call_with_interrupt(add_step, random)
                replay.flush(timeout=PATIENCE)
                if replay.inserted > inserted_count:
                    diary.write(0, number, "truncated" if is_last else None)
            diary = client.share(diary)[0]
            assert sorted(scan_ids(replay, get_actions)) == list(diary.places)
            for batch in client.batches(replay, 3):
                diary.check(batch)

    @on_ranks(table(12, PROPORTIONAL), table(12, max_staleness=10**6))
    def test_a_replay_table_works_after_interrupted_samples_updates_and_flushes(client, *tables):
        for replay in tables:
            client.fill(replay, range(12))
            ids, random = list(scan_ids(replay).values()), np.random.default_rng(client.index)
            kept_batches = []
            for _ in range(150 * client.is_learner):
                taken_count = replay.taken
                while replay.taken == taken_count:
                    batches, location = call_with_interrupt(replay.sample, random)
                assert replay.taken == taken_count + 1 and (batches or location.endswith("(return)"))
                kept_batches = kept_batches[-random.integers(6) :] + [(b, numbers_in(b)) for b in batches]
                assert all(numbers_in(batch) == numbers for batch, numbers in kept_batches)
                call = random.choice([replay.flush, partial(replay.update_priorities, ids, np.ones(12))])
                call_with_interrupt(call, random)
            client.share()
            for number in range(100, 140) if client.is_last else ():
                update = partial(replay.update, ids, rows([number] * 12))
                call_with_interrupt(update, random)
                assert len(set(numbers_in(replay.get(ids)))) in (1, 12)

    @on_ranks(table(1200, "fifo", 2))
    def test_interrupted_samples_of_a_queue_lose_and_repeat_nothing(client, queue):
        client.fill(queue, range(1200))
        yield
        batches = list(iterate_until_end(queue, np.random.default_rng(client.index)))
        assert client.share(len(batches)) == [600 // client.suite.learners] * client.suite.learners
        for step, batch in enumerate(batches):
            first = 2 * (step * client.suite.learners + client.plane.rank)
            assert batch is None or numbers_in(batch) == [first, first + 1]

    @on_ranks(epochs(2, 24, 2, max_staleness=10**6))
    def test_interrupted_samples_keep_epochs_complete(client, replay):
        random = np.random.default_rng(client.index)
        for first in range(0, 400, 100):
            client.fill(replay, range(first, first + 24))
            minibatch_count = 24 // client.suite.learners * client.is_learner
            batches = list(itertools.islice(iterate_until_end(replay, random), minibatch_count))
            numbers = client.pool(n for batch in batches for n in (numbers_in(batch) if batch else [-1, -1]))
            counts = np.bincount([number - first for number in numbers if number >= 0])
            assert len(numbers) == 48 and len(counts) <= 24 and counts.max() == 2

    @on_ranks(episodes(Transitions(3, 0.5), batch_size=8, limiter=PACE))
    def test_a_step_that_ends_episodes_is_written_whole_or_times_out(client, replay):
        if not client.is_first:
            return
        writer, step_count = replay.writer(6), 0
        with pytest.raises(TimeoutError):
            while True:
                numbers = np.arange(1, 7)
                writer.add(steps(numbers), True, False, observations(numbers), timeout=0.3)
                step_count += 6
        assert step_count > 0 and replay._sink.write_count == 2 * step_count


class Modes(Suite):
    @on_ranks(table(64), epochs(12, 22, 4, max_staleness=10**6))
    def test_no_mode_of_one_sample_affects_a_later_batch(client, *tables):
        modes = [
            torch.inference_mode,
            torch.no_grad,
            partial(torch.autocast, "cpu"),
            partial(torch.device, "meta"),
        ]
        weight = torch.ones(1, requires_grad=True, device=client.plane.device)
        for replay in tables:
            client.fill(replay, range(replay.capacity))
            for mode in modes * 4 * client.is_learner:
                time.sleep(0.002)  # so that a burst has several batches
                with mode():
                    replay.sample(timeout=PATIENCE)
                reward = replay.sample(timeout=PATIENCE)["info"]["reward"]
                assert reward.dtype == torch.float32 and reward.device == client.plane.device
                reward.mul_(weight).sum().backward()
            assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


class Forks(Suite):
    @on_ranks(table(16), episodes(Transitions(3, 0.5)))
    def test_a_forked_child_cannot_use_a_table(client, replay, episodic):
        client.fill(replay, range(16))
        writer, scan = episodic.writer(), replay.scan(4)
        ids, values = next(scan).ids.cpu(), rows(range(4))

        def try_every_call():
            for call in [
                partial(replay.add, rows(1)),
                partial(replay.extend, values),
                partial(replay.update_priorities, ids, [1] * 4),
                partial(replay.get, ids),
                partial(replay.update, ids, values),
                partial(writer.add, steps(1)),
                partial(writer.extend, steps([1])),
                partial(writer.truncate, observations(1)),
                partial(len, replay),
                partial(list, replay),
                partial(next, scan),
                lambda: replay.inserted,
                *(replay.sample, replay.flush, replay.scan, replay.clear, episodic.writer),
            ]:
                with pytest.raises(RuntimeError, match="forked child"):
                    call()

        assert run_in_child(try_every_call)()
        client.settle(replay)
        assert len(replay) == 16 and not episodic.inserted

    @on_ranks(table(1000))
    def test_a_parent_and_its_child_do_not_change_each_others_batches(client, replay):
        client.fill(replay, range(1000))
        if not client.is_learner:
            return
        dropped_batch, kept_batch = (
            {key: tensor.cpu() for key, tensor in batch.items() if key != "info"}
            for batch in client.batches(replay, 2)
        )
        dropped_numbers, kept_numbers = (batch["number"].tolist() for batch in (dropped_batch, kept_batch))
        read_end, write_end = os.pipe()

        def change_and_check_batches():
            kept_batch["number"].numpy().fill(-1)
            os.read(read_end, 1)
            assert dropped_batch["number"].tolist() == dropped_numbers

        has_succeeded = run_in_child(change_and_check_batches)
        try:
            dropped_batch.clear()
            client.numbers(replay, 60)
        finally:
            os.write(write_end, b"x")
        assert has_succeeded() and kept_batch["number"].tolist() == kept_numbers
