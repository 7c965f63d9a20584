"""Queues, threads and processes: nothing is lost or torn, and nothing hangs (promises 1, 6 and 10)."""

import functools
import multiprocessing
import subprocess
import sys
import threading
import time

import pytest
from table.helpers import PROPORTIONAL, SAMPLERS, by_number, in_threads, numbers_in, rows

from conduit_hpc import Fifo, MinSize
from conduit_hpc.table import waiting

PATIENCE = 30  # seconds; reached only by a failing test


def soon(function):
    """Calls `function` once the other threads have most likely begun to wait."""
    return lambda: time.sleep(0.05) or function()


@pytest.fixture
def queue(make_table):
    """Holds rows 0 to 5, with room for two more."""
    table = make_table(8, sampler=Fifo(), batch_size=4)
    table.extend(rows(range(6)))
    return table


def drain(table):
    return [number for batch in table for number in numbers_in(batch)]


@pytest.mark.parametrize("timeout", [0, 0.01])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampling_an_empty_table_times_out_and_says_why(make_table, sampler, timeout):
    with pytest.raises(TimeoutError, match=r"batch of 2 .* 0 of 8 rows"):
        make_table(8, sampler=SAMPLERS[sampler]).sample(2, timeout=timeout)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_an_endless_wait_with_no_other_thread_is_an_error(make_table, sampler):
    with pytest.raises(RuntimeError, match="batch of 2"):
        make_table(8, sampler=SAMPLERS[sampler]).sample(2)


def test_an_endless_wait_fails_once_the_last_other_thread_ends(queue):
    threading.Timer(0.05, queue.add, [rows(6)]).start()
    with pytest.raises(RuntimeError, match="7 of 8 rows"):
        queue.sample(8)


def test_a_long_wait_says_what_it_waits_for(queue, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "FIRST_REPORT_SECONDS", 1e-9)
    with pytest.raises(TimeoutError):
        queue.sample(8, timeout=0.3)
    assert "6 of 8 rows" in caplog.text


def test_a_full_queue_refuses_to_wait_for_ever_or_past_the_timeout(queue):
    queue.extend(rows([6, 7]), timeout=0)
    with pytest.raises(TimeoutError, match="room"):
        queue.add(rows(8), timeout=0.01)
    with pytest.raises(RuntimeError, match="room"):
        queue.add(rows(8))
    assert drain(queue) == list(range(8))


def test_a_queue_refuses_a_batch_that_it_can_never_fill(queue):
    with pytest.raises(ValueError, match=r"8 .* 9"):
        queue.sample(9)


def test_a_sample_that_times_out_takes_nothing(queue):
    with pytest.raises(TimeoutError):
        queue.sample(7, timeout=0.01)
    assert [numbers_in(batch) for batch in queue] == [[0, 1, 2, 3], [4, 5]]
    assert list(queue) == []


@pytest.mark.parametrize(("count", "written"), [(3, 0), (8, 0), (9, 2)])
def test_a_write_that_times_out_is_partial_only_if_it_exceeds_the_capacity(queue, count, written):
    with pytest.raises(TimeoutError, match=f"{written} of {count} rows are written"):
        queue.extend(rows(range(6, 6 + count)), timeout=0.01)
    assert drain(queue) == list(range(6 + written))


def test_a_write_with_a_timeout_is_split_for_a_starving_reader(queue):
    _, batch = in_threads(
        lambda: queue.extend(rows(range(6, 12)), timeout=PATIENCE),
        soon(lambda: queue.sample(8, timeout=PATIENCE)),
    )
    assert numbers_in(batch) + drain(queue) == list(range(12))


def test_iteration_follows_a_writer_to_its_end(queue):
    threading.Timer(0.05, queue.extend, [rows(range(6, 103))]).start()
    batches = [numbers_in(batch) for batch in queue]
    assert batches == [list(range(start, min(start + 4, 103))) for start in range(0, 103, 4)]


def test_min_size_counts_the_rows_that_a_queue_has_ever_had(make_table):
    table = make_table(8, sampler=Fifo(), limiter=MinSize(4))
    table.extend(rows(range(4)))
    assert [numbers_in(table.sample(1, timeout=0)) for _ in range(4)] == [[0], [1], [2], [3]]
    with pytest.raises(TimeoutError) as caught:
        table.sample(1, timeout=0)
    assert "to start" not in str(caught.value)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_write_ends_a_readers_wait(make_table, sampler):
    table = make_table(8, sampler=SAMPLERS[sampler])
    batch, _ = in_threads(lambda: table.sample(1, timeout=PATIENCE), soon(lambda: table.add(rows(5))))
    assert numbers_in(batch) == [5]


def test_a_table_without_mass_waits_for_an_update(make_table):
    table = make_table(8, sampler=PROPORTIONAL)
    table.add(rows(5))
    ids = table.sample(1).ids
    table.update_priorities(ids, [0])
    with pytest.raises(TimeoutError, match="zero priority"):
        table.sample(1, timeout=0)
    batch, _ = in_threads(
        lambda: table.sample(1, timeout=PATIENCE), soon(lambda: table.update_priorities(ids, [2]))
    )
    assert by_number(batch, "probabilities") == {5: 1}


def test_a_queue_delivers_each_row_once_and_each_writers_in_order(make_table):
    table = make_table(8, sampler=Fifo())

    def write(writer, step):
        for start in range(1000 * writer, 1000 * writer + 1000, step):
            if step == 1:
                table.add(rows(start), timeout=PATIENCE)
            else:
                table.extend(rows(range(start, start + step)), timeout=PATIENCE)

    def read(count):
        return [n for _ in range(2000 // count) for n in numbers_in(table.sample(count, timeout=PATIENCE))]

    writers = [functools.partial(write, *pair) for pair in enumerate([1, 5, 8, 125])]
    first, second, *_ = in_threads(lambda: read(5), lambda: read(8), *writers)
    assert sorted(first + second) == list(range(4000))
    for numbers in (first, second):
        assert sorted(numbers, key=lambda number: number // 1000) == sorted(numbers)


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_wide_rows_are_never_torn(make_table, sampler):
    table, width = make_table(8, sampler=SAMPLERS[sampler]), 1 << 18

    def add():
        for number in range(100):
            table.add(rows(number, width))

    def extend():
        for number in range(100, 199, 3):
            table.extend(rows(range(number, number + 3), width))

    def read():
        for _ in range(30):
            batch = table.sample(2, timeout=PATIENCE)
            assert len(numbers_in(batch)) == 2
            table.update_priorities(batch.ids, [1, 2])

    in_threads(read, read, add, extend)
    assert len(table) == 8


def test_threads_may_race_to_write_the_first_row(make_table):
    def write(table, barrier, number):
        barrier.wait()
        table.add(rows(number))

    for _ in range(30):
        table, barrier = make_table(4, sampler=Fifo()), threading.Barrier(4)
        in_threads(*(functools.partial(write, table, barrier, number) for number in range(4)))
        assert sorted(numbers_in(table.sample(4))) == [0, 1, 2, 3]


def succeeds_in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(5)
    child.kill()
    child.join()
    return child.exitcode == 0


@pytest.mark.host
@pytest.mark.usefixtures("four_threads")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "while a thread samples"])
def test_a_forked_child_has_a_working_table_of_its_own(make_table, busy):
    table, done = make_table(8), threading.Event()
    table.extend(rows([1] * 8, 1 << 16))
    held = table.sample(32)

    def child():
        own_table = make_table(8)
        own_table.extend(rows([2] * 8, 1 << 16))
        assert numbers_in(own_table.sample(32, timeout=1)) == [2] * 32
        assert numbers_in(table.sample(32, timeout=1)) == [1] * 32

    def sample_until_done():
        while busy and not done.is_set():
            table.sample(32)

    sampler = threading.Thread(target=sample_until_done)
    sampler.start()
    try:
        assert all(succeeds_in_a_fork(child) for _ in range(3))
    finally:
        done.set()
        sampler.join()
    assert numbers_in(held) == numbers_in(table.sample(32)) == [1] * 32


def test_a_host_table_loads_no_mpi_cupy_ray_or_h5py_and_lets_python_exit():
    program = """
import sys, numpy, conduit_hpc
table = conduit_hpc.Table(8, sampler=conduit_hpc.Prioritized())
table.add({"x": numpy.zeros(1 << 16)})
table.sample(8)
print(sorted({"mpi4py", "cupy", "ray", "h5py"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).strip() == "[]"
