"""Every sampler, view and limiter together, against a plain-Python model of random episodes."""

import itertools
import math

import numpy as np
import pytest
from table.episodes import FINAL_OFFSET, Diary, Playwright, observations, step_fields, steps
from table.helpers import PROPORTIONAL, assert_drawn_in_proportion

from conduit_hpc import MinSize, SamplesPerInsert, Sequences, Transitions, Uniform

VIEWS = [
    Transitions(),
    Transitions(3, 0.5),
    Transitions(1, 0.9, 4),
    Transitions(2, 1, 2),
    Sequences(1),
    Sequences(4, 2),
    Sequences(9, 3),
    Sequences(2, 5),
]
LIMITERS = [None, MinSize(7), SamplesPerInsert(4, 5, 30)]
BATCH = 12


class Comparison:
    def __init__(self, table, view, limiter, max_staleness):
        self.table, self.diary, self.limiter, self.bound = table, Diary(view), limiter, max_staleness
        self.versions, self.priorities, self.ids = {}, {}, {}
        self.sampled = self.dropped = 0
        self.stale = set()

    def held(self):
        return [n for n in list(self.versions)[-self.table.capacity :] if n not in self.stale]

    def masses(self):
        oldest = len(self.versions) - self.table.capacity + 1
        drawable = [number for number in self.held() if self.diary.is_complete(number, oldest)]
        return {n: 1 if self.table.sampler == Uniform() else self.priorities[n] for n in drawable}

    def lead(self):
        """Of the writers over the readers."""
        return (len(self.versions) - self.limiter.min_size) * self.limiter.ratio - self.sampled

    def can_write(self, count):
        if not isinstance(self.limiter, SamplesPerInsert) or len(self.versions) < self.limiter.min_size:
            return True
        return not self.masses() or self.lead() + count * self.limiter.ratio <= self.limiter.tolerance

    def can_sample(self):
        if isinstance(self.limiter, SamplesPerInsert):
            if len(self.versions) < self.limiter.min_size or self.lead() - BATCH < -self.limiter.tolerance:
                return False
        elif self.limiter and len(self.versions) < self.limiter.n:
            return False
        return bool(self.masses())

    def write(self, playwright, version):
        for number in playwright.step(version=version, timeout=0):
            self.versions[number], self.priorities[number] = version, number % 3 + 1
        if self.bound is not None:
            self.stale |= {n for n in self.held() if self.versions[n] < self.table.version - self.bound}

    def sample(self):
        if not self.can_sample():
            with pytest.raises(TimeoutError):
                self.table.sample(timeout=0)
            return
        batch, masses = self.table.sample(timeout=0), self.masses()
        numbers, self.sampled = self.diary.check(batch), self.sampled + BATCH
        assert batch.probabilities.tolist() == pytest.approx(
            [masses[n] / sum(masses.values()) for n in numbers]
        )
        assert batch.weights.tolist() == pytest.approx([min(masses.values()) / masses[n] for n in numbers])
        assert batch.versions.tolist() == [self.versions[n] for n in numbers]
        for number, row_id in zip(numbers, batch.ids.tolist(), strict=True):
            assert self.ids.setdefault(number, row_id) == row_id

    def update(self, random):
        numbers = random.choice(list(self.ids), 4).tolist() if self.ids else []
        priorities = random.integers(1, 9, len(numbers)).tolist()
        self.table.update_priorities([self.ids[number] for number in numbers], priorities)
        self.priorities.update(zip(numbers, priorities, strict=True))


@pytest.mark.parametrize("limiter", LIMITERS, ids=repr)
@pytest.mark.parametrize("sampler", [Uniform(), PROPORTIONAL], ids=["uniform", "prioritized"])
@pytest.mark.parametrize("view", VIEWS, ids=repr)
def test_a_table_of_episodes_agrees_with_its_model(make_table, view, sampler, limiter):
    for seed, (ragged, bound) in enumerate([(False, None), (True, None), (False, 2), (True, 1)]):
        random = np.random.default_rng([seed, VIEWS.index(view), LIMITERS.index(limiter)])
        envs = [[None], [None, 3], [2, 1, None]][random.integers(3)]
        capacity = 3 * view.reach.overlap + int(random.choice([7, 20, 50]))
        settings = {"sampler": sampler, "limiter": limiter, "max_staleness": bound, "batch_size": BATCH}
        table = make_table(capacity, fields=step_fields(ragged), view=view, **settings)
        both, numbers = Comparison(table, view, limiter, bound), itertools.count(1)
        options = {"ragged": ragged, "mean_length": int(random.choice([2, 6, 30]))}
        writers = [
            Playwright(both.diary, table.writer(n), n, numbers, random.integers(99), **options) for n in envs
        ]
        for turn in range(150):
            writer = random.integers(len(writers))
            if random.random() < 0.03:
                writers[writer].reset()
            elif both.can_write(envs[writer] or 1):
                both.write(writers[writer], max(turn // 15 - int(random.integers(3)), 0))
            if random.random() < 0.5:
                both.sample()
            if random.random() < 0.2:
                both.update(random)
            assert (len(table), table.dropped) == (len(both.held()), len(both.stale))
        assert len(both.versions) > capacity


@pytest.mark.parametrize("sampler", [Uniform(), PROPORTIONAL], ids=["uniform", "prioritized"])
@pytest.mark.parametrize("view", [Transitions(3, 0.5, 2), Sequences(3, 2), Sequences(2, 70)], ids=repr)
def test_windows_are_drawn_in_proportion(make_table, view, sampler):
    table = make_table(300, fields=step_fields(), view=view, sampler=sampler)
    both = Comparison(table, view, None, None)
    playwright = Playwright(
        both.diary, table.writer(3), 3, itertools.count(1), 0, mean_length=view.reach.stride * 9
    )
    for _ in range(250):
        both.write(playwright, 0)
    masses = both.masses()
    numbers = table.sample(math.ceil(50 * sum(masses.values())))["action"]
    numbers = numbers.reshape(len(numbers), -1)[:, 0].tolist()
    assert_drawn_in_proportion(numbers, [masses.get(number, 0) for number in range(800)])


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("view", VIEWS, ids=repr)
def test_runs_of_steps_are_written_as_they_would_be_one_by_one(make_table, view, ragged):
    table = make_table(60, fields=step_fields(ragged), view=view, sampler=PROPORTIONAL, batch_size=BATCH)
    both, random = Comparison(table, view, None, None), np.random.default_rng(VIEWS.index(view))
    writers = [table.writer(), table.writer()]
    for _ in range(60):
        numbers = len(both.versions) + 1 + np.arange(random.choice([1, 2, 7, 25, 70]))
        stream, ending = random.integers(2), [None, None, "terminated", "truncated"][random.integers(4)]
        flags, final_obs = (ending == "terminated", ending == "truncated"), FINAL_OFFSET + numbers[-1]
        writers[stream].extend(
            steps(numbers, ragged), *flags, observations(final_obs, ragged), numbers % 3 + 1
        )
        for number in numbers.tolist():
            both.diary.write(stream, number, ending if number == numbers[-1] else None)
            both.versions[number], both.priorities[number] = 0, number % 3 + 1
        both.sample()
    with pytest.raises(TypeError, match="num_envs"):
        table.writer(2).extend(steps([1, 2], ragged))
