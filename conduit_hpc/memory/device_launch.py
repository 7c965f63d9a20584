"""Lays a gather out as launches of gather.cu. It needs no GPU, so the kernel can be tested without one."""

from importlib import resources

from conduit_hpc.memory.base import (
    COPY_WORDS,
    INLINE,
    LIST,
    REPEAT,
    SIZE,
    SOURCE,
    TARGET,
    TARGET_STRIDE,
    Int64s,
)
from conduit_hpc.memory.native import direct, kernel

THREADS, UNROLL = 256, 4
MAX_FIELDS, SHORT_SCRIPT = 24, 256  # Kernel arguments are limited to 4 kB.

_ITEMS, _WIDTH, _FIRST_BLOCK, _LINE_WORDS = REPEAT, COPY_WORDS, COPY_WORDS + 1, COPY_WORDS + 2
_COPIES = 2
_SCRIPT = _COPIES + MAX_FIELDS * _LINE_WORDS
LAUNCH_WORDS = _SCRIPT + SHORT_SCRIPT


def source() -> str:
    limits = {"THREADS": THREADS, "UNROLL": UNROLL, "MAX_FIELDS": MAX_FIELDS, "SHORT_SCRIPT": SHORT_SCRIPT}
    defines = "".join(f"#define {name} {value}\n" for name, value in limits.items())
    return defines + resources.files(__package__).joinpath("gather.cu").read_text()


def is_short(script: Int64s, count: int) -> bool:
    """Whether a launch can carry the script. One of several lines may have inline values, which it cannot."""
    return script.size <= min(count, SHORT_SCRIPT)


def parts_of(spans: Int64s) -> int:
    """How many blocks share a span."""
    return int(spans[:, 3].max()) // (16 * THREADS * UNROLL) + 1


@direct
@kernel("int64(int64[::1], int64[:, ::1], int64, int64, int64[::1], int64, int64)")
def describe(
    launch: Int64s,
    copies: Int64s,
    first_field: int,
    count: int,
    script: Int64s,
    script_address: int,
    target_row: int,
) -> int:
    """Fills `launch` for MAX_FIELDS copies from `first_field` on, and returns the number of blocks.

    A script that is not short must be in device memory too, at `script_address`.
    """
    fields = blocks = 0
    for copy in copies[first_field : first_field + MAX_FIELDS]:
        if copy[SIZE] == 0:
            continue
        line = launch[_COPIES + fields * _LINE_WORDS :]
        for column in range(COPY_WORDS):
            line[column] = copy[column]
        if copy[LIST] == INLINE:
            line[SOURCE] = script_address + 8 * count * copy[SOURCE]
        line[TARGET] += target_row * copy[REPEAT] * copy[TARGET_STRIDE]
        line[LIST], line[_ITEMS] = max(copy[LIST] * count, -1), copy[REPEAT] * count
        bits = 16  # Listed records are aligned as their size is.
        for column in range(SIZE + 1):
            bits |= line[column]
        line[_WIDTH], line[_FIRST_BLOCK] = bits & -bits, blocks
        blocks += -(-line[_ITEMS] * (copy[SIZE] // line[_WIDTH]) // (THREADS * UNROLL))
        fields += 1
    launch[0], launch[1] = fields, script_address
    for i in range(0 if script_address else script.size):
        launch[_SCRIPT + i] = script[i]
    return blocks
