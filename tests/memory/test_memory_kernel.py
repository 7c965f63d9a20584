"""The GPU kernel without a GPU: it compiles for both vendors, and its source runs on the CPU."""

import ctypes
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from memory.gather_cases import Gather, Move

from conduit_hpc.memory import HOST, device_launch
from conduit_hpc.memory.device_launch import LAUNCH_WORDS, MAX_FIELDS, SHORT_SCRIPT, THREADS, UNROLL

SHIM = """
#define __global__
#define __device__
#define __forceinline__ inline
static struct { unsigned x; } blockIdx, threadIdx;
"""
GRID = """
extern "C" int launch_bytes() { return sizeof(Launch); }
extern "C" void run(const Launch* launch, unsigned blocks) {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) gather(*launch);
}
extern "C" void run_moves(const Span* spans, unsigned count, unsigned parts) {
    for (blockIdx.x = 0; blockIdx.x < count * parts; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) move(spans, parts);
}
"""


def build(command, source, file):
    """The compiler's output file and its messages."""
    compiler, *options = command.split()
    if not shutil.which(compiler):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{compiler} is not installed")
    file.write_text(source)
    output = file.with_suffix(".out")
    result = subprocess.run([compiler, *options, file, "-o", output], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return output, result.stdout + result.stderr


def test_it_compiles_for_nvidia_without_copying_its_argument_to_the_stack(tmp_path):
    _, messages = build("nvcc -arch=sm_80 -cubin -Xptxas -v", device_launch.source(), tmp_path / "gather.cu")
    assert set(re.findall(r"(\d+) bytes stack frame", messages)) == {"0"}, messages


def test_it_compiles_for_amd_without_scratch_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_PLATFORM", "amd")  # or hipcc hands the job to nvcc, where that is installed
    source = "#include <hip/hip_runtime.h>\n" + device_launch.source()
    output, _ = build(
        "hipcc -O3 --offload-arch=gfx90a --cuda-device-only -S", source, tmp_path / "gather.hip"
    )
    assembly = output.read_text()
    assert "gfx90a" in assembly and set(re.findall(r"private_segment_fixed_size (\d+)", assembly)) == {"0"}


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """A misaligned access traps, as it would on a GPU."""
    command = (
        "g++ -O2 -shared -fPIC -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error"
    )
    file = tmp_path_factory.mktemp("kernel") / "gather.cpp"
    return ctypes.CDLL(str(build(command, SHIM + device_launch.source() + GRID, file)[0]))


def blocks_of(case):
    source, target = HOST.allocate(case.source.size), HOST.allocate(case.target.size)
    source.owner[: case.source.size], target.owner[: case.target.size] = case.source, case.target
    return source, target


def gathered(kernel, case):
    source, target = blocks_of(case)
    copies, count, script, target_row = case.arguments(source.address, target.address)
    launch = np.full(LAUNCH_WORDS, -1)
    address = 0 if device_launch.is_short(script, count) else script.ctypes.data
    for first in range(0, len(copies), MAX_FIELDS):
        blocks = device_launch.describe(launch, copies, first, count, script, address, target_row)
        kernel.run(ctypes.c_void_p(launch.ctypes.data), blocks)
    return target.owner[: case.target.size]


def test_the_launch_has_one_size_in_both_languages_and_fits_in_the_arguments(kernel):
    assert kernel.launch_bytes() == 8 * LAUNCH_WORDS <= 4096


@pytest.mark.parametrize("sources", ["in order", "listed", "scripted"])
@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
@pytest.mark.parametrize(
    ("sizes", "count"),
    [
        pytest.param([1], 1, id="one word"),
        pytest.param([0, 3, 0, 0, 4, 0], 9, id="empty fields"),
        pytest.param([0] * MAX_FIELDS + [1], 9, id="an empty launch"),
        pytest.param([THREADS * UNROLL + extra for extra in (-1, 0, 1, 4000)], 3, id="rows across blocks"),
        pytest.param(range(1, MAX_FIELDS + 1), 40, id="most fields"),
        pytest.param(range(2 * MAX_FIELDS + 3), 40, id="too many fields"),
        pytest.param([1, 2, 7], SHORT_SCRIPT, id="most rows"),
        pytest.param([1, 2, 7], SHORT_SCRIPT + 1, id="too many rows"),
        pytest.param([3] * (MAX_FIELDS + 1), 3 * SHORT_SCRIPT, id="too many of both"),
    ],
)
def test_its_source_agrees_with_numpy_on_the_cpu(kernel, sizes, count, width, sources):
    case = Gather(sizes, count, unit=width, sources=sources, seed=width)
    assert np.array_equal(gathered(kernel, case), case.expected)


@pytest.mark.parametrize("most", [3, 100, 20_000])
@pytest.mark.parametrize("unit", [1, 4, 16])
def test_its_moves_of_spans_agree_with_numpy_on_the_cpu(kernel, unit, most):
    case = Move(unit, most)
    source, target = blocks_of(case)
    spans = case.spans(source.address, target.address)
    kernel.run_moves(ctypes.c_void_p(spans.ctypes.data), len(spans), device_launch.parts_of(spans))
    assert np.array_equal(target.owner[: case.target.size], case.expected)
