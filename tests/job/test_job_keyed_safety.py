"""Keyed tables and `connect` under interrupts, forks and a low limit on descriptors."""

import collections
import gc
import os
import resource
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from interrupts import count_events, interrupt_at
from job_harness import OPEN_MPI

import conduit_hpc as conduit
from conduit_hpc import serving
from conduit_hpc.limits import count_open_descriptors
from conduit_hpc.transport.parcel import KEPT_BYTES, MAX_INLINE_BYTES

pytestmark = [
    pytest.mark.host,
    pytest.mark.xdist_group("keyed safety"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
DESCRIPTOR_LIMIT = 256
TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    job = {
        "output": tmp_path_factory.mktemp("keyed"),
        "actors": {"count": 1},
        "learners": {"count": 2, "independent": True, "device": "cpu"},
        "owners": {"count": 2},
        "keyed": {"rows": {}},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OPEN_MPI.items():
            patch.setenv(name, value)
        with conduit.serve(job) as address:
            launcher = psutil.Process(serving._processes_by_token[address.token].launcher.pid)
            for process in launcher.children(recursive=True):
                process.rlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))
            yield address


@pytest.fixture
def table(address):
    gc.collect()
    return conduit.connect(address, "actor").keyed("rows")


def start_child(function):
    """Return the pid of a forked child, whose exit status tells whether `function` returned."""
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(TIMEOUT_SECONDS)
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)


def test_rank_selects_a_slot_and_local_rank_is_a_learners_default(address, monkeypatch):
    assert conduit.connect(address, rank=np.int64(1)).rank == 1
    for rank, error_type in [(2, ConnectionError), (-1, ValueError), ("0", TypeError), (True, TypeError)]:
        with pytest.raises(error_type, match="rank"):
            conduit.connect(address, rank=rank)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    learner = conduit.connect(address)
    assert (learner.rank, conduit.connect(address, "actor").rank, conduit.connect(address, rank=0).rank) == (
        1,
        0,
        0,
    )
    with pytest.raises(ConnectionError, match="learner 1 is in use"):
        conduit.connect(address)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(ConnectionError, match=r"LOCAL_RANK=2.*learners\.count"):
        conduit.connect(address)
    monkeypatch.delenv("TORCHELASTIC_RUN_ID")
    assert conduit.connect(address).rank == 0


def test_small_puts_need_no_descriptor_and_large_ones_name_the_limit(address, table):
    row_count = DESCRIPTOR_LIMIT + 50
    for row in range(row_count):
        table.put([row], {"small": [row]})
    with pytest.raises(MemoryError, match=f"limit of {DESCRIPTOR_LIMIT} open files"):
        for stored_count in range(row_count):
            table.put([stored_count], {"large": np.full((1, MAX_INLINE_BYTES), stored_count)})
    for rank in (0, 1):
        reader = conduit.connect(address, rank=rank).keyed("rows")
        descriptor_count = count_open_descriptors()
        rows = [reader.get([row], "large")["large"] for row in range(stored_count)]
        assert count_open_descriptors() <= descriptor_count
        assert [row[0, -1] for row in rows] == list(range(stored_count)) and stored_count > 100
        assert reader.get(range(row_count), "small")["small"].tolist() == list(range(row_count))
    with pytest.raises(KeyError):
        table.get([stored_count], "large")
    table.clear(range(row_count))
    table.put([0], {"large": np.zeros((1, MAX_INLINE_BYTES))})


# Python swallows an interrupt while it closes a generator.
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("width", [1, MAX_INLINE_BYTES, KEPT_BYTES // 16])
@pytest.mark.parametrize("operation", ["put", "get", "clear"])
def test_an_interrupt_leaves_a_call_applied_or_not_and_no_lock_held(table, operation, width):
    def put_rows(value):
        table.put([1, 2], {"a": np.full((2, width), value), "b": [value, value]})

    def read_values():
        values = set()
        for row in (1, 2):
            try:
                for column in table.get([row], ["a", "b"]).values():
                    values |= {column.numpy().min(), column.numpy().max()}
            except KeyError:
                values.add(None)
        return values

    call, expected = {
        "put": (lambda: put_rows(1), {1}),
        "get": (lambda: table.get([2, 1], ["a", "b"]), {0}),
        "clear": (lambda: table.clear([1, 2]), {None}),
    }[operation]
    put_rows(0)
    event_count = count_events(call)
    with ThreadPoolExecutor(1) as other_thread:
        for event_index in np.random.default_rng(width).permutation(event_count)[:40].tolist():
            other_thread.submit(put_rows, 0).result(TIMEOUT_SECONDS)
            with interrupt_at(event_index) as tracer:
                call()
            assert other_thread.submit(read_values).result(TIMEOUT_SECONDS) in ({0}, expected), (
                tracer.location
            )


def test_a_forked_child_cannot_use_the_table_and_keeps_its_values(address, table):
    table.put([1], {"x": np.zeros((1, KEPT_BYTES), np.uint8)})
    values = table.get([1], "x")
    read_end, write_end = os.pipe()

    def check_child():
        for call in (
            lambda: table.put([1], {"x": [9]}),
            lambda: table.get([1], "x"),
            lambda: table.clear([1]),
        ):
            with pytest.raises(RuntimeError, match="forked child"):
                call()
        address.close()
        os.read(read_end, 1)
        assert not values["x"].numpy().any()

    pid = start_child(check_child)
    values.clear()
    for value in range(1, 6):
        table.put([1], {"x": np.full((1, KEPT_BYTES), value, np.uint8)})
    os.write(write_end, b"\n")
    assert os.waitpid(pid, 0)[1] == 0
    time.sleep(0.2)
    assert table.get([1], "x")["x"].unique().tolist() == [5]
    os.close(read_end)
    os.close(write_end)


@pytest.mark.filterwarnings("ignore:.*MaskedTensor")
def test_masked_values_are_rejected_in_every_form(table):
    masked = np.ma.array([1, 2], mask=[False, True])
    masked_tensor = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    table.put([1, 2], {"x": [7, 8]})
    for column in [
        masked,
        list(masked),
        [masked, masked],
        ([np.ones(2), masked], [np.ones(2)]),
        [[1, np.ma.masked], [2]],
        collections.deque([masked, masked]),
        masked_tensor,
        [masked_tensor, torch.ones(2)],
    ]:
        with pytest.raises(ValueError, match="'y': it has masked values"):
            table.put([1, 2], {"x": [0, 0], "y": column})
    with pytest.raises(ValueError, match="ids has masked values"):
        table.put([1, np.ma.masked], {"x": [0, 0]})
    with pytest.raises(TypeError, match="names must be strings"):
        table.get([1], [["x"]])
    assert table.get([1, 2], "x")["x"].tolist() == [7, 8]
