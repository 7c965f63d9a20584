"""The gather and the copy of the memory under test, against NumPy."""

import numpy as np
import pytest
from memory.gather_cases import Gather, Move
from table.helpers import in_threads

from conduit_hpc.memory import HOST, memory_on

pytestmark = pytest.mark.usefixtures("four_threads")
any_sources = pytest.mark.parametrize("sources", ["in order", "listed", "scripted"])


def upload(memory, array):
    block = memory.allocate(array.size)
    memory.copy(block.address, array.ctypes.data, array.size)
    memory.synchronize()
    return block


def download(memory, block, size):
    array = np.empty(size, np.uint8)
    memory.copy(array.ctypes.data, block.address, size)
    memory.synchronize()
    return array


def gathered(memory, case, source_memory=None, target_memory=None):
    source, target = (
        upload(source_memory or memory, case.source),
        upload(target_memory or memory, case.target),
    )
    memory.gather(*case.arguments(memory.reach(source), memory.reach(target)))
    memory.synchronize()
    return download(target_memory or memory, target, case.target.size)


@any_sources
@pytest.mark.parametrize("unit", [1, 2, 4, 8, 16])
def test_random_sizes_alignments_and_strides(device, unit, sources):
    memory, random = memory_on(device), np.random.default_rng(unit)
    for seed in range(25):
        sizes = random.integers(random.choice([4, 40, 300]), size=random.integers(1, 8))
        case = Gather(sizes, int(2 ** random.uniform(0, 10)), unit=unit, sources=sources, seed=seed)
        assert np.array_equal(gathered(memory, case), case.expected), seed


@any_sources
@pytest.mark.parametrize(
    ("sizes", "count"),
    [
        ([8], 0),
        ([0], 5),
        (range(130), 33),
        (range(500, 580), 130),
        ([3, 8], 40_000),
        ([70_001, 5], 67),
        ([300_001], 1),
    ],
    ids=["no rows", "no bytes", "every small size", "streamed", "many rows", "wide rows", "one wide row"],
)
def test_extreme_shapes(device, sizes, count, sources):
    case = Gather(sizes, count, sources=sources)
    assert np.array_equal(gathered(memory_on(device), case), case.expected)


def test_large_gathers_from_several_threads_at_once(device):
    def repeat(seed):
        memory, case = memory_on(device), Gather([1000, 7], 300, seed=seed)
        return lambda: all(np.array_equal(gathered(memory, case), case.expected) for _ in range(100))

    assert in_threads(*map(repeat, range(3))) == [True] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("end", ["source_memory", "target_memory"])
def test_a_gpu_gathers_from_and_to_host_memory(device, end):
    memory = memory_on(device)
    for seed in range(5):
        case = Gather([1, 16, 1000], 600, unit=2**seed, seed=seed)
        assert np.array_equal(gathered(memory, case, **{end: HOST}), case.expected)


@pytest.mark.parametrize("size", [0, 1, 4097, 48 << 10, (5 << 20) + 3])
def test_a_copy_moves_exactly_its_bytes(device, size):
    memory = memory_on(device)
    values, expected = np.random.default_rng(0).integers(256, size=(2, size + 64), dtype=np.uint8)
    source, target = upload(memory, values), upload(memory, expected)
    memory.copy(target.address + 3, source.address + 5, size)
    expected[3 : 3 + size] = values[5 : 5 + size]
    assert np.array_equal(download(memory, target, size + 64), expected)


@pytest.mark.parametrize("most", [3, 100, 20_000])
@pytest.mark.parametrize("unit", [1, 4, 16])
def test_spans_are_moved_and_padded_with_zeros(device, unit, most):
    memory, case = memory_on(device), Move(unit, most)
    source, target = upload(memory, case.source), upload(memory, case.target)
    memory.move(case.spans(source.address, target.address))
    assert np.array_equal(download(memory, target, case.target.size), case.expected)
