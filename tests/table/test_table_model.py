"""Any sequence of calls leaves a table like a plain-Python model of it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from table.helpers import numbers_in, rows

from conduit_hpc import Fifo, MinSize, Prioritized, Uniform


class Model:
    def __init__(self, capacity, sampler, min_size):
        self.capacity, self.sampler, self.min_size = capacity, sampler, min_size
        self.is_queue = sampler == Fifo()
        self.priorities = {}  # of the rows held, by number, oldest first
        self.versions = []  # of all rows ever written
        self.highest = 0

    def write(self, priority, version):
        self.priorities[len(self.versions)] = 0
        self.update(len(self.versions), (self.highest or 1) if priority is None else priority)
        self.versions.append(version)
        if len(self.priorities) > self.capacity:
            del self.priorities[min(self.priorities)]

    def update(self, number, priority):
        if number in self.priorities:
            self.priorities[number], self.highest = priority, max(self.highest, priority)

    def masses(self):
        """Of the rows that can be drawn."""
        if len(self.versions) < self.min_size:
            return {}
        alpha, eps = getattr(self.sampler, "alpha", 0), getattr(self.sampler, "eps", 1)
        return {number: (p + eps) ** alpha for number, p in self.priorities.items() if p + eps}


class Comparison:
    """Makes each call on both a table and its model."""

    def __init__(self, table, model):
        self.table, self.model, self.ids = table, model, {}

    def add(self, priority, version):
        if self.model.is_queue and len(self.model.priorities) == self.model.capacity:
            with pytest.raises(TimeoutError):
                self.table.add(rows(-1), priority, version=version, timeout=0)
        else:
            self.table.add(rows(len(self.model.versions)), priority, version=version)
            self.model.write(priority, version)

    def extend(self, priorities, explicit, version):
        model, first = self.model, len(self.model.versions)
        if model.is_queue:
            priorities = priorities[: model.capacity - len(model.priorities)]
        new = rows(range(first, first + len(priorities)))
        self.table.extend(new, priorities if explicit else None, version=version)
        for priority in priorities:
            model.write(priority if explicit else None, version)

    def update(self, changes):
        known = list(self.ids)
        changes = [(known[-1 - index % len(known)], priority) for index, priority in changes if known]
        self.table.update_priorities([self.ids[number] for number, _ in changes], [p for _, p in changes])
        for change in changes:
            self.model.update(*change)

    def sample(self, count):
        model, masses = self.model, self.model.masses()
        count = min(count, model.capacity) if model.is_queue else count
        assert self.table.can_sample(count) == (len(masses) >= (count if model.is_queue else 1))
        if len(masses) < (count if model.is_queue else 1):
            with pytest.raises(TimeoutError):
                self.table.sample(count, timeout=0)
            return
        batch = self.table.sample(count, timeout=0)
        numbers = numbers_in(batch)
        assert len(numbers) == count and set(numbers) <= set(masses)
        if model.is_queue:
            assert numbers == list(masses)[:count]
            model.priorities = dict(list(model.priorities.items())[count:])
        total = 1 if model.is_queue else sum(masses.values())
        least, beta = min(masses.values()), getattr(model.sampler, "beta", 0)
        assert batch.probabilities.tolist() == pytest.approx(
            [masses[n] / total for n in numbers], rel=1e-9, abs=0
        )
        assert batch.weights.tolist() == pytest.approx(
            [(least / masses[n]) ** beta for n in numbers], rel=1e-5
        )
        assert batch.versions.tolist() == [model.versions[n] for n in numbers]
        for number, row_id in zip(numbers, batch.ids.tolist(), strict=True):
            assert self.ids.setdefault(number, row_id) == row_id
        assert len(set(self.ids.values())) == len(self.ids)


priorities = st.sampled_from([0, 1e-9, 0.1, 1, 2.5, 1000, 1e12])
versions = st.integers(0, 2)
calls = st.one_of(
    st.tuples(st.just("add"), st.none() | priorities, versions),
    st.tuples(st.just("extend"), st.lists(priorities, max_size=25), st.booleans(), versions),
    st.tuples(
        st.just("extend"), st.integers(60, 150).map(lambda count: [1] * count), st.booleans(), versions
    ),
    st.tuples(st.just("update"), st.lists(st.tuples(st.integers(0, 30), priorities), max_size=8)),
    st.tuples(st.just("sample"), st.integers(1, 20)),
)


@pytest.mark.parametrize("sampler", [Uniform(), Fifo(), Prioritized(), Prioritized(2, 1, 0)], ids=repr)
@given(
    capacity=st.sampled_from([1, 2, 3, 8, 9, 17, 65]),
    min_size=st.integers(1, 5),
    script=st.lists(calls, min_size=15, max_size=40),
)
def test_a_table_agrees_with_its_model(make_table, sampler, capacity, min_size, script):
    min_size = min(min_size, capacity)
    table = make_table(capacity, sampler=sampler, limiter=MinSize(min_size))
    both = Comparison(table, Model(capacity, sampler, min_size))
    for name, *arguments in [*script, ("sample", 50)]:
        getattr(both, name)(*arguments)
        assert len(table) == len(both.model.priorities)
