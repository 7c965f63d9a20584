"""Owners alone, and clients that are no ranks and that come and go."""

import gc
import pickle
import signal
import subprocess
import sys
import time

import pytest
import torch
from job_harness import HERE, OPEN_MPI
from table.helpers import fields, numbers_in, rows
from table.test_table_finishing import FIELDS, ragged_numbers, ragged_rows

import conduit_hpc as conduit

pytestmark = [pytest.mark.host, pytest.mark.xdist_group("serving")]
PATIENCE = 40
WIDTH = 100_000


def table(capacity, sampler, **more):
    return {"capacity": capacity, "batch_size": 4, "sampler": sampler, "fields": fields(), **more}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    tables = {
        "replay": table(16, {"kind": "prioritized", "alpha": 1, "eps": 0}, transform=lambda batch: batch),
        "held": table(16, "uniform"),
        "queue": table(12, "fifo", fields=FIELDS),
        "wide": table(500, "fifo", fields=fields(WIDTH), batch_size=1),
        "shared": table(8, "fifo"),
    }
    job = {
        "actors": {"count": 1},
        "learners": {"count": 2, "independent": True, "device": "cpu"},
        "owners": {"count": 2},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OPEN_MPI.items():
            patch.setenv(name, value)
        with conduit.serve(job | {"output": tmp_path_factory.mktemp("served"), "tables": tables}) as address:
            yield address
    with pytest.raises(ConnectionError, match="have stopped"):
        conduit.connect(address)


@pytest.fixture(autouse=True)
def free_seats():
    gc.collect()


@pytest.fixture
def client(address):
    """A process that runs some lines with a `plane`, once it has printed its first."""
    started = []

    def start(role, lines):
        script = "import pickle, sys, conduit_hpc\nfrom table.helpers import rows\n"
        script += f"plane = conduit_hpc.connect(pickle.loads({pickle.dumps(address)!r}), {role!r})\n{lines}"
        started.append(
            subprocess.Popen([sys.executable, "-u", "-c", script], cwd=HERE.parent, stdout=subprocess.PIPE)
        )
        assert started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_clients_write_sample_update_and_share_weights(address):
    assert len(pickle.dumps(address)) < 300
    actor, learner = conduit.connect(pickle.loads(pickle.dumps(address)), "actor"), conduit.connect(address)
    assert (
        learner.push_weights({"w": torch.ones(2)})
        == actor.pull_weights({}, min_version=1, timeout=PATIENCE)
        == 1
    )
    actor.table("replay").extend(rows(range(16)))
    actor.table("replay").flush(timeout=PATIENCE)
    replay, ids = learner.table("replay"), {}
    while len(ids) < 16:
        batch = replay.sample(timeout=PATIENCE)
        ids |= zip(numbers_in(batch), batch.ids.tolist(), strict=True)
    replay.update_priorities(list(ids.values()), [float(number == 7) for number in ids])
    replay.flush(timeout=PATIENCE)
    batch = replay.sample(timeout=PATIENCE)
    assert numbers_in(batch) == [7] * 4 and batch.versions.tolist() == [1] * 4
    assert (actor.rank, learner.size) == (0, 2)


def test_a_queue_loses_and_repeats_nothing_as_clients_come_and_go(address):
    got, seeds = [], set()
    for visit in range(8):
        actor, learner = conduit.connect(address, "actor"), conduit.connect(address)
        actor.table("queue").extend(ragged_rows(range(5 * visit, 5 * visit + 5)), timeout=PATIENCE)
        got += ragged_numbers(learner.table("queue").sample(timeout=PATIENCE))
        seeds.add(actor.seed)
        del actor, learner
        gc.collect()
    assert got == list(range(32)) and len(seeds) == 8


def test_a_seat_is_not_given_away_while_its_batches_are_held(address):
    first = conduit.connect(address)
    first.table("held").extend(rows(range(16)))
    batch = first.table("held").sample(timeout=PATIENCE)
    numbers = numbers_in(batch)
    del first
    second = conduit.connect(address)
    with pytest.raises(ConnectionError, match=r"all 2 seats for learners.*learners\.count"):
        conduit.connect(address)
    assert second.rank == 1 and numbers_in(batch) == numbers
    del batch
    third = conduit.connect(address)
    assert (
        third.rank == 0
        and len({n for _ in range(99) for n in numbers_in(third.table("held").sample())}) == 16
    )


def test_a_writer_that_is_killed_loses_no_flushed_row_and_tears_none(address, client):
    lines = f"""
wide = plane.table("wide")
wide.extend(rows(range(10), {WIDTH}))
wide.flush()
print("flushed")
for number in range(10, 400):
    wide.add(rows(number, {WIDTH}))
"""
    client("actor", lines).send_signal(signal.SIGKILL)
    conduit.connect(address, "actor").table("wide").add(rows(1000, WIDTH))
    wide, got = conduit.connect(address).table("wide"), []
    while got[-1:] != [1000]:
        got += numbers_in(wide.sample(timeout=PATIENCE))
    assert got[:-1] == list(range(len(got) - 1)) and len(got) > 10


def test_a_learner_that_is_killed_while_it_waits_takes_no_rows_with_it(address, client):
    victim = client("learner", 'print("waiting"); plane.table("shared").sample()')
    shared = conduit.connect(address).table("shared")
    time.sleep(0.3)
    victim.kill()
    victim.wait()
    shared.extend(rows(range(8)))
    assert [n for _ in range(2) for n in numbers_in(shared.sample(timeout=PATIENCE))] == list(range(8))


IN_STEP = """
import gc, os, signal, conduit_hpc as conduit
from table.helpers import fields, numbers_in, rows
table = {"capacity": 16, "batch_size": 4, "fields": fields()}
tables = {"queue": table | {"sampler": "fifo"}, "rollouts": table | {"sampler": "epochs", "max_staleness": 9}}
address = conduit.serve({"output": "output", "learners": {"device": "cpu"}, "tables": tables})
for visit in range(3):
    plane = conduit.connect(address)
    plane.table("queue").extend(rows(range(8 * visit, 8 * visit + 8)))
    plane.table("rollouts").extend(rows(range(16 * visit, 16 * visit + 16)))
    assert numbers_in(plane.table("queue").sample(timeout=40)) == list(range(4 * visit, 4 * visit + 4))
    assert {number // 16 for number in numbers_in(plane.table("rollouts").sample(timeout=40))} == {visit}
    assert plane.push_weights({"step": 0}) == visit + 1
    del plane
print("done", flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_prefetched_rows_go_to_the_next_learner_and_the_owners_end_with_their_caller(launch):
    job = launch([sys.executable, "-c", IN_STEP])
    assert job.wait() == -signal.SIGKILL and "done" in job.text and "Traceback" not in job.text, job.text


def test_a_job_that_cannot_start_raises_its_reason(tmp_path):
    with pytest.raises(ValueError, match="can never fill a batch of 4"):
        conduit.serve({"output": tmp_path, "tables": {"queue": table(2, "fifo")}})


ON_TWO_NODES = """
import pickle, subprocess, sys, conduit_hpc as conduit
table = {"capacity": 8, "batch_size": 8, "sampler": "fifo", "fields": {"number": {"dtype": "int64"}}}
job = {"output": "output", "actors": {}, "learners": {"independent": True}, "tables": {"queue": table}}
with conduit.serve(job | {"owners": {"count": 4}}) as address:
    start = f"import pickle, conduit_hpc; address = pickle.loads({pickle.dumps(address)!r});"
    start += "queue = conduit_hpc.connect(address).table('queue');"
    lines = "queue.extend(dict(number=range(8))); queue.flush()", "print(queue.sample()['number'].tolist())"
    for node, line in zip(["node1", "node2"], lines):
        step = ["srun", "--overlap", "-N1", "-n1", "-w", node]
        subprocess.run([*step, sys.executable, "-c", start + line], check=True)
"""


def test_in_an_allocation_every_node_gets_its_owners(on_slurm):
    job = on_slurm("salloc", "-N2", sys.executable, "-c", ON_TWO_NODES).succeed()
    assert "4 owners, 2 nodes" in job.text and str(list(range(8))) in job.text
