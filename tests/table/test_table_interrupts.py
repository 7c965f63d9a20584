"""An exception at any point of a call leaves the table equal to its model from before or after the call."""

import copy
import itertools
import signal
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest
import torch
from interrupts import Interrupt, interrupt_at
from table.episodes import FINAL_OFFSET, Diary, observations, step_fields, steps, tokens_of
from table.helpers import PROPORTIONAL, fields, in_threads, map_leaves, numbers_in, rows

from conduit_hpc import Epochs, Fifo, Sequences, Transitions, Uniform
from conduit_hpc.table.chunk_arena import ChunkAllocator

SEED = 0
CAPACITY = 12
CALL_COUNT = 400
SAMPLE_SIZE = 400  # which misses none of CAPACITY rows with priorities from 1 to 3
ERROR_TYPES = [Interrupt, MemoryError, EOFError]

# Python only reports an exception that is raised while it closes a generator.
pytestmark = pytest.mark.filterwarnings("ignore:Exception ignored:pytest.PytestUnraisableExceptionWarning")


class RowModel:
    """A table without a view. Each row is [number, payload, priority, version]."""

    def __init__(self, sampler, max_staleness):
        self.sampler = sampler
        self.max_staleness = max_staleness
        self.ring = []  # A replay table's stale rows keep their slots.
        self.inserted = self.version = self.max_priority = self.sampled_count = 0

    @property
    def is_queue(self):
        return isinstance(self.sampler, Fifo | Epochs)

    def get_rows(self):
        min_version = 0 if self.max_staleness is None else self.version - self.max_staleness
        return self.ring if self.is_queue else [row for row in self.ring if row[3] >= min_version]

    def write(self, numbers, priorities, version):
        for number, priority in zip(numbers, priorities or itertools.repeat(None), strict=False):
            priority = priority or self.max_priority or 1
            self.max_priority = max(self.max_priority, priority)
            self.ring = [*self.ring, [number, number, priority, version]][-CAPACITY:]
        self.inserted += len(numbers)
        if self.max_staleness is not None:
            self.set_version(max(version, self.version))

    def set_version(self, version):
        self.version = version
        if self.is_queue and self.max_staleness is not None and not self.sampled_count:
            self.ring = [row for row in self.ring if row[3] >= version - self.max_staleness]

    def set_priorities(self, priority_by_number):
        for row in self.get_rows():
            row[2] = priority_by_number.get(row[0], row[2])
            self.max_priority = max(self.max_priority, row[2])

    def set_payloads(self, payload_by_number):
        for row in self.ring:
            row[1] = payload_by_number.get(row[0], row[1])

    def sample(self, count):
        if isinstance(self.sampler, Fifo):
            del self.ring[:count]
        elif isinstance(self.sampler, Epochs):
            self.sampled_count += count
            if self.sampled_count == self.sampler.n * CAPACITY:
                self.clear()

    def clear(self):
        self.ring = []
        self.sampled_count = self.max_priority = 0

    def get_state(self):
        stored = self.get_rows()
        masses = {row[0]: row[2] if self.sampler == PROPORTIONAL else 1 for row in stored}
        probabilities = {number: round(mass / sum(masses.values()), 9) for number, mass in masses.items()}
        listed = [(number, payload, version) for number, payload, _, version in stored]
        return (len(stored), self.inserted, self.version, listed, {} if self.is_queue else probabilities)


class Harness:
    """Interrupts calls, and keeps every model that agrees with all that the table has shown."""

    def __init__(self, table, model, seed):
        self.table = table
        self.models = [model]
        self.random = np.random.default_rng(seed)
        self.numbers = itertools.count(1)
        self.interrupt_count = 0
        self._event_counts = defaultdict(lambda: 150)

    def call(self, name, call_table, change_model):
        event_index = int(self.random.integers(1.2 * self._event_counts[name]))
        with interrupt_at(event_index, ERROR_TYPES[event_index % len(ERROR_TYPES)]) as tracer:
            call_table()
        changed_models = copy.deepcopy(self.models)
        for model in changed_models:
            change_model(model)
        if tracer.location:
            self.interrupt_count += 1
            self._event_counts[name] = max(self._event_counts[name], 1.5 * event_index)
            changed_models += self.models
        else:
            self._event_counts[name] = tracer.event_count
        state = self.read_state()  # A lock that is still held would make this raise.
        expected_states = [model.get_state() for model in changed_models]
        assert state in expected_states, f"{name}, interrupted at {tracer.location}"
        models = [
            model
            for model, expected in zip(changed_models, expected_states, strict=True)
            if expected == state
        ]
        self.models = list({self.describe_model(model): model for model in models}.values())

    def describe_model(self, model):
        return repr(vars(model))

    def choose_priorities(self, count):
        return self.random.integers(1, 4, count).tolist()

    def choose_input(self, values):
        """Tensors on the table's device, arrays, which take the fast path, or lists, which do not."""
        convert = [np.asarray, np.ndarray.tolist, lambda array: torch.tensor(array, device=self.table.device)]
        chosen = convert[self.random.integers(3)]
        return map_leaves(lambda value: chosen(value) if isinstance(value, np.ndarray) else value, values)


class RowHarness(Harness):
    def __init__(self, table, model, seed, is_ragged):
        super().__init__(table, model, seed)
        self.is_ragged = is_ragged
        self.ids = {}

    def build_payload(self, payloads):
        payload = {"payload": rows(payloads)}
        if not self.is_ragged:
            return payload
        tokens = [np.array(tokens_of(number), np.int32) for number in np.ravel(payloads).tolist()]
        return payload | {"tokens": tokens if np.ndim(payloads) else tokens[0]}

    def read_rows(self, batch):
        payloads = numbers_in(batch["payload"])
        if self.is_ragged:
            padded_rows = zip(batch["tokens"].tolist(), batch.lengths["tokens"].tolist(), strict=True)
            assert [row[:length] for row, length in padded_rows] == list(map(tokens_of, payloads))
        for number, row_id in zip(batch["number"].tolist(), batch.ids.tolist(), strict=True):
            assert self.ids.setdefault(number, row_id) == row_id
        return list(zip(batch["number"].tolist(), payloads, batch.versions.tolist(), strict=True))

    def read_state(self):
        table, probabilities = self.table, {}
        listed = [row for batch in table.scan(CAPACITY) for row in self.read_rows(batch)]
        if listed and not self.models[0].is_queue:
            batch = table.sample(SAMPLE_SIZE, timeout=0)
            assert set(self.read_rows(batch)) == set(listed)
            rounded = [round(probability, 9) for probability in batch.probabilities.tolist()]
            probabilities = dict(zip(batch["number"].tolist(), rounded, strict=True))
        return (len(table), table.inserted, table.version, listed, probabilities)

    def write(self):
        table, random = self.table, self.random
        max_count = CAPACITY - len(table) if self.models[0].is_queue else CAPACITY + 5
        count = min(int(random.choice([1, 1, 3, 7, CAPACITY + 5])), max_count)
        if not count:
            return
        numbers = list(itertools.islice(self.numbers, count))
        priorities = self.choose_priorities(count) if random.random() < 0.5 else None
        version = max(table.version + int(random.choice([-1, 0, 0, 0, 0, 0, 1])), 0)
        if isinstance(table.sampler, Epochs):
            version = table.version
        written = numbers[0] if count == 1 else numbers
        values = self.choose_input({"number": np.array(written), **self.build_payload(written)})
        method = table.add if count == 1 else table.extend
        self.call(
            method.__name__,
            lambda: method(values, priorities, version=version),
            lambda model: model.write(numbers, priorities, version),
        )

    def sample(self):
        if len(self.table) >= (CAPACITY if isinstance(self.table.sampler, Epochs) else 4):
            self.call("sample", lambda: self.table.sample(4, timeout=0), lambda model: model.sample(4))

    def choose_known_rows(self):
        numbers = self.random.permutation(list(self.ids)[-CAPACITY - 3 :])[:4].tolist()
        return numbers, np.array([self.ids[number] for number in numbers], np.int64)

    def update_priorities(self):
        numbers, ids = self.choose_known_rows()
        priorities = self.choose_priorities(len(ids))
        self.call(
            "update_priorities",
            lambda: self.table.update_priorities(ids, np.array(priorities, np.float32)),
            lambda model: model.set_priorities(dict(zip(numbers, priorities, strict=True))),
        )

    def update(self):
        numbers, ids = self.choose_known_rows()
        if numbers:
            payloads = list(itertools.islice(self.numbers, len(numbers)))
            values = self.choose_input(self.build_payload(payloads))
            self.call(
                "update",
                lambda: self.table.update(ids, values),
                lambda model: model.set_payloads(dict(zip(numbers, payloads, strict=True))),
            )

    def raise_version(self):
        version = self.table.version + 1
        if not isinstance(self.table.sampler, Epochs):
            self.call(
                "version",
                lambda: setattr(self.table, "version", version),
                lambda model: model.set_version(version),
            )

    def clear(self):
        self.call("clear", self.table.clear, RowModel.clear)


@pytest.mark.parametrize("is_ragged", [False, True], ids=["fixed", "ragged"])
@pytest.mark.parametrize(
    ("sampler", "max_staleness"),
    [*itertools.product([Uniform(), PROPORTIONAL, Fifo()], [None, 1]), (Epochs(2), 0)],
    ids=repr,
)
def test_interrupted_calls_on_rows(make_table, sampler, max_staleness, is_ragged):
    declared = {"number": {"dtype": "int64"}, "payload": fields()}
    if is_ragged:
        declared["tokens"] = step_fields(ragged=True)["said"]
    table = make_table(CAPACITY, fields=declared, sampler=sampler, max_staleness=max_staleness)
    harness = RowHarness(table, RowModel(sampler, max_staleness), SEED, is_ragged)
    calls = [harness.write, harness.sample, harness.update_priorities, harness.update]
    calls += [harness.raise_version, harness.clear]
    for index in harness.random.choice(len(calls), CALL_COUNT, p=[0.45, 0.25, 0.1, 0.1, 0.06, 0.04]):
        calls[index]()
    assert harness.interrupt_count > CALL_COUNT // 4
    in_threads(table.clear)


class StepModel:
    def __init__(self, view, is_prioritized):
        self.diary = Diary(view)
        self.is_prioritized = is_prioritized
        self.priorities = {}  # of the stored steps, oldest first
        self.inserted = 0

    def write(self, stream_numbers, endings):
        for (stream, number), ending in zip(stream_numbers, endings, strict=True):
            self.diary.write(stream, number, ending)
            self.priorities[number] = number % 3 + 1
        self.priorities = dict(list(self.priorities.items())[-CAPACITY:])
        self.inserted += len(endings)

    def truncate(self, streams):
        for stream in streams:
            self.diary.end(stream, "truncated")

    def get_masses(self):
        oldest = min(self.priorities, default=0)
        return {
            number: priority if self.is_prioritized else 1
            for number, priority in self.priorities.items()
            if self.diary.is_complete(number, oldest)
        }

    def set_priorities(self, priority_by_number):
        self.priorities |= {
            n: priority for n, priority in priority_by_number.items() if n in self.get_masses()
        }

    def clear(self):
        self.priorities = {}

    def get_state(self):
        masses = self.get_masses()
        probabilities = {number: round(mass / sum(masses.values()), 9) for number, mass in masses.items()}
        return (len(self.priorities), self.inserted, list(self.priorities), probabilities)


class StepHarness(Harness):
    """Streams 0 to 2 share a writer, and stream 3 has one without `num_envs`."""

    def __init__(self, table, model, seed, is_ragged):
        super().__init__(table, model, seed)
        self.is_ragged = is_ragged
        self.vector_writer = table.writer(3)
        self.single_writer = table.writer()
        self.batch = None

    def describe_model(self, model):
        return repr([model.priorities, [model.diary.last_of(stream) for stream in range(4)]])

    def call(self, name, call_table, change_model):
        super().call(name, call_table, change_model)
        if self.batch is not None:
            self.models[0].diary.check(self.batch)

    def read_state(self):
        table, probabilities = self.table, {}
        numbers = [number for batch in table.scan(CAPACITY) for number in batch["action"].tolist()]
        try:
            batch = table.sample(SAMPLE_SIZE, timeout=0)
            starts = batch["action"].reshape(SAMPLE_SIZE, -1)[:, 0].tolist()
            rounded = [round(probability, 9) for probability in batch.probabilities.tolist()]
            probabilities = dict(zip(starts, rounded, strict=True))
            self.batch = table.sample(CAPACITY)
        except TimeoutError:
            self.batch = None
        return (len(table), table.inserted, numbers, probabilities)

    def build_finals(self, numbers):
        return self.choose_input(observations(FINAL_OFFSET + np.array(numbers), self.is_ragged))

    def add(self):
        mask = self.random.random(3) < self.random.choice([0.6, 1, 1])
        numbers = np.array([next(self.numbers) if is_active else 499_999 for is_active in mask])
        endings = self.random.choice(["", "terminated", "truncated"], 3, p=[0.8, 0.1, 0.1])
        step, final_obs = self.choose_input(steps(numbers, self.is_ragged)), self.build_finals(numbers)
        flags = (endings == "terminated", endings == "truncated")
        active = [(stream, int(numbers[stream])) for stream in np.flatnonzero(mask).tolist()]
        self.call(
            "add",
            lambda: self.vector_writer.add(step, *flags, final_obs, numbers % 3 + 1, mask),
            lambda model: model.write(active, endings[mask].tolist()),
        )

    def extend(self):
        numbers = np.array(list(itertools.islice(self.numbers, self.random.choice([2, 5, CAPACITY + 3]))))
        ending = str(self.random.choice(["", "terminated", "truncated"]))
        new_steps, final_obs = (
            self.choose_input(steps(numbers, self.is_ragged)),
            self.build_finals(numbers[-1]),
        )
        flags = (ending == "terminated", ending == "truncated")
        self.call(
            "extend",
            lambda: self.single_writer.extend(new_steps, *flags, final_obs, numbers % 3 + 1),
            lambda model: model.write(
                [(3, n) for n in numbers.tolist()], [""] * (len(numbers) - 1) + [ending]
            ),
        )

    def truncate(self):
        last_steps = [max(model.diary.last_of(stream) for model in self.models) for stream in range(3)]
        final_obs = self.build_finals(last_steps)
        self.call(
            "truncate", lambda: self.vector_writer.truncate(final_obs), lambda model: model.truncate(range(3))
        )
        if len(self.models) > 1:  # The next call needs to know each episode's last step.
            self.vector_writer.truncate(final_obs)
            for model in self.models:
                model.truncate(range(3))

    def update_priorities(self):
        if self.batch is not None:
            ids, starts = self.batch.ids[:4], self.batch["action"].reshape(CAPACITY, -1)[:4, 0].tolist()
            priorities = self.choose_priorities(4)
            self.call(
                "update_priorities",
                lambda: self.table.update_priorities(ids, priorities),
                lambda model: model.set_priorities(dict(zip(starts, priorities, strict=True))),
            )

    def sample(self):
        if self.batch is not None:
            self.call("sample", lambda: self.table.sample(4), lambda model: None)

    def clear(self):
        self.call("clear", self.table.clear, StepModel.clear)


@pytest.mark.parametrize("is_ragged", [False, True], ids=["fixed", "ragged"])
@pytest.mark.parametrize("view", [Transitions(2, frame_stack=2), Sequences(3, stride=2)], ids=repr)
@pytest.mark.parametrize("sampler", [Uniform(), PROPORTIONAL], ids=["uniform", "prioritized"])
def test_interrupted_calls_on_episodes(make_table, sampler, view, is_ragged):
    table = make_table(CAPACITY, fields=step_fields(is_ragged), sampler=sampler, view=view)
    harness = StepHarness(table, StepModel(view, sampler == PROPORTIONAL), SEED, is_ragged)
    calls = [harness.add, harness.extend, harness.truncate, harness.update_priorities, harness.sample]
    calls.append(harness.clear)
    call_count = CALL_COUNT // 2
    for index in harness.random.choice(len(calls), call_count, p=[0.58, 0.12, 0.1, 0.1, 0.07, 0.03]):
        calls[index]()
    assert harness.interrupt_count > call_count // 4
    in_threads(table.clear)


def test_real_signals_tear_no_window_and_leave_no_lock(make_table):
    table, counter = make_table(64, view=Transitions(), sampler=PROPORTIONAL), itertools.count()
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(40):
            writer = table.writer(4)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-3)
                while True:
                    writer.add({"obs": np.full(4, next(counter)), "reward": np.ones(4, np.float32)})
            writer = table.writer(4)
            for _ in range(2):
                writer.add({"obs": np.full(4, next(counter)), "reward": np.ones(4, np.float32)})
            (batch,) = in_threads(lambda: table.sample(200, timeout=0))
            assert torch.equal(batch["next_obs"], batch["obs"] + 1)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


def test_an_interrupted_wait_leaves_a_working_queue(make_table):
    table = make_table(2, sampler=Fifo())
    for event_index in range(120):
        for call in (
            lambda: table.sample(1, timeout=1e-4),
            lambda: table.extend(rows([1] * 3), timeout=1e-4),
        ):
            with suppress(TimeoutError), interrupt_at(event_index):
                call()
        in_threads(table.clear)
        in_threads(lambda: table.extend(rows([5, 6]), timeout=0))
        assert numbers_in(table.sample(2, timeout=0)) == [5, 6]


@pytest.mark.parametrize("view", [None, Transitions()], ids=repr)
def test_a_write_without_memory_changes_nothing(make_table, monkeypatch, view):
    tokens = {"shape": [1 << 15], "dtype": "int32", "ragged": True}
    table = make_table(3, fields={"obs": tokens, "more": tokens, "reward": {"dtype": "float32"}}, view=view)
    write = table.writer().add if view else table.add

    def write_row(number, length):
        row = {"obs": np.full(length, number, np.int32), "more": np.full(length, number, np.int32)}
        write(row | {"reward": float(number)}, *([False, True, row["obs"]] if view else []))

    def fail_allocation(*_):
        raise MemoryError

    for number in range(3):
        write_row(number, 2)
    monkeypatch.setattr(ChunkAllocator, "allocate", fail_allocation)
    for length in (10_000, 1 << 15):  # The first has room for one of its two fields.
        with pytest.raises(MemoryError):
            write_row(9, length)
    (batch,) = table.scan(3)
    assert batch["obs"].tolist() == batch["more"].tolist() == [[0, 0], [1, 1], [2, 2]]
    assert batch["reward"].tolist() == [0, 1, 2] and table.inserted == 3


@pytest.mark.parametrize("error_type", [ValueError, EOFError, KeyboardInterrupt])
@pytest.mark.parametrize("sampler", [Fifo(), Epochs(1)], ids=repr)
def test_a_transforms_error_loses_no_row_and_is_not_the_end_of_data(make_table, sampler, error_type):
    call_indices = itertools.count()

    def fail_at_second_call(batch):
        if next(call_indices) == 1:
            raise error_type("from the transform")
        return batch

    table, numbers = make_table(6, sampler=sampler, batch_size=2, transform=fail_at_second_call), []
    table.extend(rows(range(6)))
    with pytest.raises(error_type, match="from the transform"):
        for batch in table:
            numbers += numbers_in(batch)
    numbers += [number for batch in table for number in numbers_in(batch)]
    assert sorted(numbers) == list(range(6))


def test_a_reentrant_call_raises_instead_of_hanging(make_table):
    table = make_table(4, sampler=Fifo(), transform=lambda batch: table.add(rows(9)))
    table.add(rows(1))
    with pytest.raises(RuntimeError, match="reentrant call"):
        table.sample(1)
    assert len(table) == 1
