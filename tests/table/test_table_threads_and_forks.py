"""Queues that several threads use, and tables that a forked child inherits."""

import multiprocessing
import threading
import time
from contextlib import suppress

import pytest
from table.helpers import PROPORTIONAL, in_threads, numbers_in, rows

from conduit_hpc import Epochs, Fifo, Table, Transitions
from conduit_hpc.table import inheritance

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def run_in_child(function):
    """Return what `function` returns or raises in a forked child."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_result():
        try:
            sender.send(function())
        except Exception as error:
            sender.send(error)

    child = context.Process(target=send_result)
    child.start()
    try:
        assert receiver.poll(60)
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def collect_errors(calls):
    errors = []
    for call in calls:
        with pytest.raises(RuntimeError) as raised:
            call()
        errors.append(str(raised.value))
    return errors


def test_a_childs_writes_to_an_inherited_table_raise(make_table):
    table, episodes = make_table(8, sampler=PROPORTIONAL), make_table(8, view=Transitions())
    queues = [make_table(2, sampler=sampler, batch_size=1) for sampler in (Fifo(), Epochs())]
    for each in (table, *queues):
        each.extend(rows([1, 2]))
    ids, writer, step = table.sample(1).ids.cpu(), episodes.writer(), {"obs": 0, "reward": 0.0}
    calls = [
        lambda: table.add(rows(3)),
        lambda: table.extend(rows([3])),
        lambda: table.update_priorities(ids, [2]),
        lambda: table.update(ids, {"number": [3]}),
        lambda: setattr(table, "version", 1),
        table.clear,
        episodes.writer,
        lambda: writer.add(step),
        lambda: writer.extend({"obs": [0], "reward": [0.0]}),
        lambda: writer.truncate(1),
        *(queue.sample for queue in queues),
    ]
    errors = run_in_child(lambda: collect_errors(calls))
    assert len(errors) == len(calls) and all("forked child" in error for error in errors)
    table.add(rows(3))
    assert len(table) == 3


@pytest.mark.host
@pytest.mark.parametrize("seed", [None, 0])
def test_each_child_samples_from_its_own_stream(make_table, seed):
    table, twin = make_table(10_000, seed=seed), make_table(10_000, seed=seed)
    for each in (table, twin):
        each.extend(rows(range(10_000)))

    def sample_numbers():
        return tuple(numbers_in(table.sample(8)))

    samples = [run_in_child(sample_numbers) for _ in range(3)] + [sample_numbers()]
    assert len(set(samples)) == 4
    assert seed is None or samples[-1] == tuple(numbers_in(twin.sample(8)))


@pytest.mark.gpu
def test_a_child_cannot_sample_a_gpu_table(make_table):
    table = make_table(4)
    table.add(rows(1))
    assert "forked child" in str(run_in_child(lambda: table.sample(1)))


@pytest.mark.host
def test_two_threads_run_the_fork_handlers_at_once(make_table):
    """It calls the handlers itself, because filelock, which torch may import, rejects concurrent forks."""
    tables = [make_table(4) for _ in range(5)]

    def run_handlers():
        for _ in range(200):
            inheritance._lock_tables()
            time.sleep(0)
            assert all(table._lock.is_owned() for table in tables)
            inheritance._unlock_tables()
            assert not any(table._lock.is_owned() for table in tables)

    in_threads(run_handlers, run_handlers)
    for table in tables:
        table.add(rows(2))


@pytest.mark.parametrize("is_started_first", [True, False])
def test_a_loop_over_a_drained_queue_ignores_threads_that_never_wrote(make_table, is_started_first):
    is_done = threading.Event()
    thread = threading.Thread(target=is_done.wait, args=[60])
    if is_started_first:
        thread.start()
    table = make_table(8, sampler=Fifo(), batch_size=2)
    if not is_started_first:
        thread.start()
    table.extend(rows(range(5)))
    assert [numbers_in(batch) for batch in table] == [[0, 1], [2, 3], [4]]
    assert thread.is_alive()
    is_done.set()
    thread.join()


def test_a_loop_waits_for_a_producers_first_and_later_writes(make_table, monkeypatch):
    monkeypatch.setattr("conduit_hpc.table.writer_threads.FIRST_WRITE_TIMEOUT_SECONDS", 0)
    table = make_table(8, sampler=Fifo(), batch_size=2)

    def produce_slowly():
        for number in range(3):
            threading.Event().wait(0.15)
            table.add(rows(number))

    producer = threading.Thread(target=produce_slowly)
    producer.start()
    assert [numbers_in(batch) for batch in table] == [[0, 1], [2]]
    producer.join()


@pytest.mark.parametrize(("capacity", "batch_size", "group_size"), [(25, 8, 4), (10, 10, 4), (7, 6, 5)])
@pytest.mark.parametrize("timeout", [0, 60])
def test_a_queue_keeps_the_rows_of_one_extend_adjacent(make_table, capacity, batch_size, group_size, timeout):
    table, group_count = make_table(capacity, sampler=Fifo(), batch_size=batch_size), 30

    def write_groups(first_group):
        for group in range(first_group, first_group + group_count):
            table.extend(rows([group] * group_size))

    def read_rows():
        numbers = []
        while len(numbers) < 3 * group_count * group_size:
            with suppress(TimeoutError):
                numbers += numbers_in(table.sample(timeout=timeout))
        return numbers

    writers = [lambda first=first: write_groups(first) for first in (0, 100, 200)]
    numbers = in_threads(read_rows, *writers)[0]
    assert numbers == [group for group in numbers[::group_size] for _ in range(group_size)]


@pytest.mark.parametrize("resumes", [False, True])
def test_a_loop_over_a_loaded_queue_ignores_unrelated_threads(resumes, tmp_path):
    source = Table(8, sampler=Fifo(), batch_size=2)
    source.extend({"number": [0, 1, 2]})
    source.save(path := tmp_path / "queue.h5")
    is_finished = threading.Event()
    unrelated_thread = threading.Thread(target=is_finished.wait, args=(10,))
    unrelated_thread.start()
    queue = Table.load(path) if resumes else Table(8, sampler=Fifo(), batch_size=2, load=path)
    assert [batch["number"].tolist() for batch in queue] == [[0, 1], [2]]
    assert unrelated_thread.is_alive()
    is_finished.set()
    unrelated_thread.join()


def test_a_first_write_that_a_loop_has_missed_logs_a_warning(caplog):
    has_loop_ended = threading.Event()
    producer = threading.Thread(
        target=lambda: has_loop_ended.wait(10) and queue.add({"number": 1}), name="producer"
    )
    producer.start()
    queue = Table(8, sampler=Fifo(), batch_size=1)
    queue.add({"number": 0})
    assert len(list(queue)) == 1
    assert not caplog.text
    has_loop_ended.set()
    producer.join()
    assert "before the first write of thread 'producer'" in caplog.text
    assert len(queue) == 1
