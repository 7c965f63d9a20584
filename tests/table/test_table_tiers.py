"""Tables whose ring spans two tiers. Without a GPU, both are the host's."""

import numpy as np
import pytest
import torch
from table import test_table_episode_model as episodes
from table import test_table_finishing as finishing
from table import test_table_model as rows_model
from table import test_table_pacing as pacing
from table.helpers import PROPORTIONAL, SAMPLERS, map_leaves, numbers_in, rows

from conduit_hpc import Fifo, Table, Transitions
from conduit_hpc.memory import HOST
from conduit_hpc.table import table as in_process


@pytest.fixture(params=[0, 0.3, 0.9])
def split(request, monkeypatch):
    def tiers(spec, schema, memory, reserve):
        first = int(request.param * spec.capacity)
        return [(memory, first), (HOST, spec.capacity - first)]

    monkeypatch.setattr(in_process, "tiers_that_fit", tiers)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_rows_agree_with_the_model(split, make_table, sampler):
    table, random = make_table(17, sampler=SAMPLERS[sampler]), np.random.default_rng(0)
    both = rows_model.Comparison(table, rows_model.Model(17, SAMPLERS[sampler], 1))
    for _ in range(60):
        both.add(2.5, 1)
        both.extend([1.0] * int(random.integers(25)), True, 0)
        both.sample(int(random.integers(1, 20)))
    assert len(table) == len(both.model.priorities)


def test_episodes_ragged_rows_and_sweeps_hold_too(split, make_table):
    episodes.test_a_table_of_episodes_agrees_with_its_model(make_table, episodes.VIEWS[3], PROPORTIONAL, None)
    finishing.test_ragged_rows_come_back_padded_to_the_longest_across_wrap_arounds(make_table, "fifo")
    pacing.test_stale_rows_are_dropped_and_counted_and_no_others(make_table, Fifo(), 7)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_a_write_to_the_host_tier_waits_for_the_gathers_before_it(split, make_table, place):
    queue, batches = make_table(64, sampler=Fifo()), []
    for first in range(0, 640, 64):
        queue.extend(map_leaves(lambda x: torch.from_numpy(x).to(place), rows(range(first, first + 64))))
        torch.cuda._sleep(5_000_000)
        batches.append(queue.sample(64))
    assert [number for batch in batches for number in numbers_in(batch)] == list(range(640))


@pytest.mark.gpu
def test_a_table_spills_rather_than_take_the_reserve():
    table = Table(1000, device="cuda", reserve=2**60)
    table.extend(rows(range(1000), 10_000))
    batch = table.sample(64)
    assert batch["obs"].is_cuda and len(numbers_in(batch)) == 64
    assert not any(tier.block.on_device for tier in table._sink.store.tiers)


@pytest.mark.gpu
def test_ragged_values_spill_to_the_host_instead_of_taking_the_reserve(make_table):
    torch.cuda.empty_cache()
    reserve = torch.cuda.mem_get_info()[0] - (128 << 20)
    tokens = {"shape": [1 << 20], "dtype": "int32", "ragged": True}
    table = make_table(100, fields={"tokens": tokens}, reserve=reserve)
    for number in range(100):
        table.add({"tokens": np.full(1 << 20, number, np.int32)})
    chunks = [block for block, _ in table._sink.store._ragged_arena._chunks]
    assert sum(block.size for block in chunks if not block.on_device) >= 200 << 20
    for number, batch in enumerate(table.scan(1)):
        assert (batch["tokens"] == number).all()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_calls_raise_under_graph_capture(make_table):
    table, episodes = make_table(8), make_table(8, view=Transitions())
    device_rows = map_leaves(lambda array: torch.from_numpy(array).cuda(), rows([1, 2]))
    table.extend(device_rows)
    ids, writer, step = table.get_ids([0]), episodes.writer(), {"obs": 0.0, "reward": 0.0}
    writer.add(step)
    calls = [
        lambda: table.sample(2),
        lambda: table.get(ids),
        lambda: table.extend(device_rows),
        lambda: table.add(rows(3)),
        lambda: writer.add(step),
    ]
    for call in calls:
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
            call()
    assert set(numbers_in(table.sample(50))) == {1, 2} and len(episodes) == 1
