"""Promises 1 and 2 while work is still queued on a GPU."""

import pytest
import torch
from table.helpers import PROPORTIONAL, by_number, in_threads, map_leaves, numbers_in, rows

from conduit_hpc import Fifo

pytestmark = pytest.mark.gpu
either_memory = pytest.mark.parametrize("place", ["cpu", "cuda"])


def stall():
    """Keeps the current stream busy for some tens of milliseconds."""
    torch.cuda._sleep(50_000_000)


def on_gpu(row):
    return map_leaves(lambda array: torch.tensor(array, device="cuda"), row)


@either_memory
@pytest.mark.parametrize("moved", ["number", "obs", "info"])
def test_device_and_host_values_mix_within_and_between_rows(make_table, place, moved):
    table = make_table(8, sampler=Fifo(), device=place)
    for start in range(0, 21, 7):
        one, many = rows(start + 1), rows([start + 4, start + 5])
        table.add(rows(start))
        table.add({**one, moved: on_gpu(one)[moved]})
        table.extend(rows([start + 2, start + 3]))
        table.extend({**many, moved: on_gpu(many)[moved]})
        table.add(rows(start + 6))
        batch = table.sample(7)
        assert numbers_in(batch) == list(range(start, start + 7))
        assert batch["obs"].device.type == place


def test_a_device_write_replaces_an_earlier_host_write_to_the_same_slot(make_table):
    table = make_table(2)
    table.extend(rows([0, 1]))
    table.extend(on_gpu(rows([2, 3])))
    table.add(rows(4))
    assert set(numbers_in(table.sample(100))) == {3, 4}


def test_a_thread_that_has_never_used_the_gpu_writes_and_samples(make_table):
    table, values = make_table(4, sampler=Fifo()), on_gpu(rows([1, 2]))
    table.extend(values)
    table.sample(2)
    in_threads(lambda: table.extend(values))
    assert numbers_in(*in_threads(lambda: table.sample(2))) == [1, 2]


@either_memory
@pytest.mark.parametrize("side_stream", [False, True])
def test_device_input_is_read_in_stream_order(make_table, place, side_stream):
    table = make_table(16, sampler=Fifo(), device=place)
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        values = torch.zeros(3, 1000, device="cuda")
        for step in range(1, 5):
            stall()
            values.fill_(step)
            table.extend({"x": values})
            table.add({"x": values[0]})
            values.fill_(-1)
    assert table.sample(16)["x"].tolist() == [[step] * 1000 for step in range(1, 5) for _ in range(4)]


@pytest.mark.parametrize("width", [4, 1 << 20])
def test_host_input_may_be_overwritten_while_the_stream_is_busy(make_table, width):
    table, values = make_table(6, sampler=Fifo()), torch.zeros(2, width).pin_memory()
    table.extend({"x": values})
    table.sample(2)
    stall()
    batches = []
    for step in range(5):
        table.extend({"x": values.fill_(step)})
        batches.append(table.sample(2))
    values.fill_(-1)
    assert [batch["x"].unique().tolist() for batch in batches] == [[step] for step in range(5)]


@pytest.mark.parametrize("count", [8, 2000])
def test_writes_and_samples_on_different_streams_keep_their_order(make_table, count):
    table, batches = make_table(8), []
    writer, reader = torch.cuda.Stream(), torch.cuda.Stream()
    inputs = [on_gpu(rows([step] * 8)) for step in range(6)]
    torch.cuda.synchronize()
    for step, values in enumerate(inputs):
        with torch.cuda.stream([writer, reader][step % 2]):
            stall()
        with torch.cuda.stream(writer):
            table.extend(values)
        with torch.cuda.stream(reader):
            batches.append(table.sample(count))
    reader.synchronize()
    assert [set(numbers_in(batch)) for batch in batches] == [{step} for step in range(6)]


@pytest.mark.parametrize("count", [16, 2000])
def test_a_dropped_batch_stays_intact_for_queued_kernels(make_table, count):
    table, copies = make_table(count, sampler=Fifo()), []
    inputs = [on_gpu(rows(range(step, step + count))) for step in range(10)]
    for values in inputs:
        table.extend(values)
        batch = table.sample(count)
        stall()
        copies.append(map_leaves(torch.clone, batch))
        del batch
    assert [numbers_in(copy) for copy in copies] == [list(range(step, step + count)) for step in range(10)]


@either_memory
def test_device_priorities_are_read_in_stream_order(make_table, place):
    table, priorities = make_table(2, sampler=PROPORTIONAL, device=place), torch.zeros(2, device="cuda")
    wanted = torch.tensor([1.0, 3.0], device="cuda")
    stall()
    table.extend(rows([0, 1]), priorities.copy_(wanted))
    priorities.zero_()
    assert by_number(table.sample(200), "probabilities") == {0: 0.25, 1: 0.75}


@either_memory
@pytest.mark.parametrize("bad", [[1, 256], [-1, 0], [0.5, 1], [1, 2, 3]], ids=str)
def test_bad_device_input_is_refused_by_the_next_call(make_table, place, bad):
    table = make_table(1, fields={"pixel": {"shape": [2], "dtype": "uint8"}}, device=place)
    table.add({"pixel": torch.tensor([0, 255], device="cuda")})
    with pytest.raises((ValueError, TypeError), match="pixel"):
        table.add({"pixel": torch.tensor(bad, device="cuda")})
        table.sample(1)
    assert table.sample(1)["pixel"].tolist() == [[0, 255]]
