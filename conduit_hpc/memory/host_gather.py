"""The gather for host memory.

Helper threads join in on large gathers. They claim shares as they arrive and the caller takes the rest,
so a helper that gets no core costs nothing. An OpenMP team, which waits for all of its members, took
several times longer than one thread whenever another process used a core.
"""

import ctypes
import os

import numba
import numpy as np
import torch

from conduit_hpc.memory import native
from conduit_hpc.memory.base import (
    COPY_WORDS,
    INLINE,
    LIST,
    NO_SCRIPT,
    REPEAT,
    SIZE,
    SOURCE,
    SOURCE_STRIDE,
    TARGET,
    TARGET_STRIDE,
    Int64s,
)
from conduit_hpc.memory.native import inline, kernel

LINE = 64
BLOCK_BYTES = 16 << 10  # Narrow rows are copied a field at a time, in blocks this large.
PREFETCH_BYTES = 256  # Past this much of a row, the hardware's prefetcher has caught on.
FOLLOWED_COLUMNS = 8  # It loses track of more, so a write of many wide ones fetches its own next rows.
ROWS_AHEAD, AHEAD_BYTES = 2, 1024  # The bytes are of each field.
THREAD_BYTES = 96 << 10  # The least work that pays for a thread.
ITEM_BYTES = 16  # Starting on an item takes as long as moving this much.
STREAM_FIELD_BYTES = 512
STREAM_BATCH_BYTES = 4 << 20  # A smaller batch is better left in the cache for its reader.
STREAM_WRITE_BYTES = 32 << 10  # Written rows are not read soon.
MAX_THREADS = 16  # More gain no memory bandwidth.
MAX_SHARE_BYTES = 256 << 10
POLLS_BEFORE_SLEEP = 1000  # long enough to outlast the work between two gathers in a loop

# The words of the pool: the job, the helpers, and the counters, which have a cache line to themselves.
_COPIES, _FIELDS, _SCRIPT, _SCRIPT_WORDS, _COUNT, _TARGET_ROW, _STREAM, _BLOCK, _SHARES = range(9)
_CALLERS, _HELP, _HELPERS, _THREAD, _ASLEEP, _SEMAPHORE = range(10, 16)
_UNCLAIMED, _DONE, _WORDS = 32, 33, 48


@inline
def _stream(target: int, source: int, size: int) -> None:
    head = -target % LINE
    body = (size - head) // LINE * LINE
    native.copy(target, source, head)
    for offset in range(head, head + body, LINE):
        native.prefetch(source + offset + PREFETCH_BYTES)
        native.stream_line(target + offset, source + offset)
    native.copy(target + head + body, source + head + body, size - head - body)


@inline
def _overlap(target: int, source: int, size: int, half: int) -> None:
    """Two overlapping moves of a constant size beat a call to memcpy."""
    native.copy(target, source, half)
    native.copy(target + size - half, source + size - half, half)


@inline
def _move(target: int, source: int, size: int, stream: bool) -> None:
    if size > 32:
        if stream and size >= STREAM_FIELD_BYTES:
            _stream(target, source, size)
        else:
            native.copy(target, source, size)
    elif size >= 16:
        _overlap(target, source, size, 16)
    elif size >= 8:
        _overlap(target, source, size, 8)
    elif size >= 4:
        _overlap(target, source, size, 4)
    elif size:
        native.copy(target, source, 1)
        native.copy(target + size // 2, source + size // 2, 1)
        native.copy(target + size - 1, source + size - 1, 1)


@inline
def _prefetch(copies: Int64s, field: int, script: Int64s, count: int, start: int, stop: int) -> None:
    listed, offset, span = copies[field, LIST], copies[field, SOURCE], copies[field, SIZE]
    if copies[field, SOURCE_STRIDE] <= PREFETCH_BYTES:  # A narrow record is fetched once, for all its fields.
        is_first = field == 0 or copies[field - 1, LIST] != listed
        offset, span = 0, copies[field, SOURCE_STRIDE] * is_first
    span, repeat = min(span, PREFETCH_BYTES), copies[field, REPEAT]
    if listed >= 0 and span:
        for record in script[listed * count + start * repeat : listed * count + stop * repeat]:
            native.prefetch(record + offset)
            native.prefetch(record + offset + span - 1)
            for line in range(LINE, span - 1, LINE):
                native.prefetch(record + offset + line)


@inline
def _are_narrow(copies: Int64s, stream: bool) -> bool:
    """Whether the targets are short records, of which a good part goes through the caches."""
    cached, stride = 0, copies[0, TARGET_STRIDE]
    for size in copies[:, SIZE]:
        cached += size * (size < STREAM_FIELD_BYTES or not stream)
    return copies[0, SIZE] < stride <= min(4 * cached, BLOCK_BYTES // 4)


@inline
def _prefetch_targets(copies: Int64s, field: int, row: int, rows: int) -> None:
    """Records are written a field at a time, which hardware does not foresee. Each field fetches a share."""
    stride, size = copies[0, TARGET_STRIDE], rows * copies[0, TARGET_STRIDE]
    first = copies[0, TARGET] + row * stride
    for offset in range(size * field // len(copies), size * (field + 1) // len(copies), LINE):
        native.prefetch(first + offset)


@inline
def _prefetch_item(target: int, source: int, size: int, stream: bool) -> None:
    is_streamed = stream and size >= STREAM_FIELD_BYTES  # but for its first and last lines
    for offset in range(0, min(size, AHEAD_BYTES), LINE):
        native.prefetch(source + offset)
        if not (is_streamed and offset):
            native.prefetch(target + offset)
    native.prefetch(target + size - 1)


@inline
def _move_short(target: int, stride: int, records: Int64s, offset: int, size: int, half: int) -> None:
    """Items of `half` to twice that many bytes, which is a constant."""
    for record in records:
        if record:
            _overlap(target, record + offset, size, half)
        else:
            native.zero(target, half)
            native.zero(target + size - half, half)
        target += stride


@inline
def _move_listed(target: int, stride: int, records: Int64s, offset: int, size: int, stream: bool) -> None:
    if 4 <= size <= 8:
        _move_short(target, stride, records, offset, size, 4)
    elif 16 <= size <= 32:
        _move_short(target, stride, records, offset, size, 16)
    elif 32 < size <= 64:
        _move_short(target, stride, records, offset, size, 32)
    elif 64 < size <= 128:
        _move_short(target, stride, records, offset, size, 64)
    else:
        for record in records:
            if record:
                _move(target, record + offset, size, stream)
            else:
                native.zero(target, size)
            target += stride


@inline
def _move_in_order(target: int, stride: int, source: int, step: int, n: int, size: int, stream: bool) -> None:
    for i in range(n):
        _move(target + i * stride, source + i * step, size, stream)


@kernel("void(int64[:, ::1], int64[::1], int64, int64, int64, int64, boolean, int64)")
def _gather_range(
    copies: Int64s,
    script: Int64s,
    count: int,
    start: int,
    stop: int,
    target_row: int,
    stream: bool,
    block: int,
) -> None:
    is_long_write = not script.size and stop - start > block
    has_many_columns = is_long_write and FOLLOWED_COLUMNS < len(copies) <= copies[0, TARGET_STRIDE] // LINE
    has_narrow_targets = is_long_write and not has_many_columns and _are_narrow(copies, stream)
    block = 1 if has_many_columns else block
    for first in range(start, stop, block):
        last = min(first + block, stop)
        for field in range(len(copies) if script.size else 0):
            _prefetch(
                copies, field, script, count, first if first == start else last, min(last + block, stop)
            )
        for field in range(len(copies)):
            if has_narrow_targets and last < stop:
                _prefetch_targets(copies, field, target_row + last, min(block, stop - last))
            source, step, listed = copies[field, SOURCE], copies[field, SOURCE_STRIDE], copies[field, LIST]
            size, stride, repeat = copies[field, SIZE], copies[field, TARGET_STRIDE], copies[field, REPEAT]
            target = copies[field, TARGET] + (target_row + first) * repeat * stride
            if listed >= 0:
                records = script[listed * count + first * repeat : listed * count + last * repeat]
                _move_listed(target, stride, records, source, size, stream)
                continue
            if listed == INLINE:
                source = script.ctypes.data + 8 * count * source
            source, items = source + first * repeat * step, (last - first) * repeat
            if has_many_columns:
                _prefetch_item(target + ROWS_AHEAD * stride, source + ROWS_AHEAD * step, size, stream)
            _move_in_order(target, stride, source, step, items, size, stream)
    if stream:
        native.fence()


@kernel("void(int64[:, ::1])", nogil=True)
def move(spans: Int64s) -> None:
    for i in range(len(spans)):
        source, size, target, room = spans[i, 0], spans[i, 1], spans[i, 2], spans[i, 3]
        native.prefetch(spans[min(i + 4, len(spans) - 1), 0])
        native.copy(target, source, size)
        native.zero(target + size, room - size)


@inline
def _word(pool: int, word: int) -> int:
    return pool + 8 * word


@kernel("boolean(int64)")
def _gather_share(pool: int) -> bool:
    """Claims and moves one share, if any is left. The job stays as it is until its shares are done."""
    if native.load_acquire(_word(pool, _UNCLAIMED)) <= 0:
        return False
    share = native.fetch_add(_word(pool, _UNCLAIMED), -1) - 1
    if share < 0:
        return False
    job = numba.carray(native.pointer(pool), _WORDS, np.int64)
    copies = numba.carray(native.pointer(job[_COPIES]), (job[_FIELDS], COPY_WORDS), np.int64)
    script = numba.carray(native.pointer(job[_SCRIPT]), job[_SCRIPT_WORDS], np.int64)
    start, stop = share * job[_COUNT] // job[_SHARES], (share + 1) * job[_COUNT] // job[_SHARES]
    _gather_range(copies, script, job[_COUNT], start, stop, job[_TARGET_ROW], job[_STREAM] > 0, job[_BLOCK])
    native.fetch_add(_word(pool, _DONE), 1)
    return True


@native.c_callback("void(int64)")
def _help(pool: int) -> None:
    while True:
        polls = 0
        while polls < POLLS_BEFORE_SLEEP:
            if _gather_share(pool):
                polls = 0
            else:
                polls += 1
                native.sched_yield()
        native.fetch_add(_word(pool, _ASLEEP), 1)
        while native.sem_wait(_word(pool, _SEMAPHORE)):  # until it is not interrupted by a signal
            pass


@kernel("void(int64[:, ::1], int64, int64[::1], int64, int64, int64)", nogil=True)
def gather_kernel(
    copies: Int64s, count: int, script: Int64s, target_row: int, threads: int, pool: int
) -> None:
    row_bytes = items = 0
    for field in range(len(copies)):
        row_bytes += copies[field, SIZE] * copies[field, REPEAT]
        items += copies[field, REPEAT]
    if row_bytes == 0:
        return
    stream = count * row_bytes >= (STREAM_BATCH_BYTES if script.size else STREAM_WRITE_BYTES)
    block = (
        min(max(BLOCK_BYTES // row_bytes, 1), 32) if script.size else max(BLOCK_BYTES // 2 // row_bytes, 1)
    )
    threads = min(threads, MAX_THREADS, count, count * (row_bytes + ITEM_BYTES * items) // THREAD_BYTES)
    if threads <= 1 or native.fetch_add(_word(pool, _CALLERS), 1):
        _gather_range(copies, script, count, 0, count, target_row, stream, block)
        return

    job = numba.carray(native.pointer(pool), _WORDS, np.int64)
    shares = min(count, max(4 * threads, count * row_bytes // MAX_SHARE_BYTES))
    job[_COPIES], job[_FIELDS] = copies.ctypes.data, len(copies)
    job[_SCRIPT], job[_SCRIPT_WORDS] = script.ctypes.data, script.size
    job[_COUNT], job[_TARGET_ROW] = count, target_row
    job[_STREAM], job[_BLOCK], job[_SHARES], job[_DONE] = stream, block, shares, 0
    native.store_release(_word(pool, _UNCLAIMED), shares)
    asleep = native.load_acquire(_word(pool, _ASLEEP))
    for missing in range(threads - 1 - (job[_HELPERS] - asleep)):
        if missing < asleep:
            native.fetch_add(_word(pool, _ASLEEP), -1)
            native.sem_post(_word(pool, _SEMAPHORE))
        elif not native.pthread_create(_word(pool, _THREAD), 0, job[_HELP], pool):
            job[_HELPERS] += 1
    while _gather_share(pool):
        pass
    while native.load_acquire(_word(pool, _DONE)) < shares:
        native.sched_yield()
    native.store_release(_word(pool, _CALLERS), 0)


def _start_pool() -> None:
    """Its memory is never freed, since helpers outlive the interpreter."""
    global pool
    libc = ctypes.CDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    pool = libc.calloc(_WORDS, 8)
    libc.sem_init(ctypes.c_void_p(pool + 8 * _SEMAPHORE), 0, 0)
    ctypes.c_int64.from_address(pool + 8 * _HELP).value = _help.address


pool = 0
_start_pool()
os.register_at_fork(after_in_child=_start_pool)
_gather = native.direct(gather_kernel)


def gather(copies: Int64s, count: int, script: Int64s = NO_SCRIPT, target_row: int = 0) -> None:
    _gather(copies, count, script, target_row, torch.get_num_threads(), pool)
