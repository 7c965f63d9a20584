"""Weights and checkpoints in real jobs: interrupts, forks, several nodes, and slow links."""

import os
import random
import signal
import sys
import time
from contextlib import nullcontext, suppress
from functools import partial

import pytest
import torch
from interrupts import count_events, interrupt_at
from job_harness import HERE, LAUNCH, NUMBERS, TCP, TWO_NODES, need_mpich, on, save

TIMEOUT_SECONDS = 60


def make_weights(version, size=8):
    return {"a": torch.full([size], version), "step": version, "b": torch.full([size], version)}


def get_versions(target):
    return {*map(int, target["a"].aminmax()), target["step"], *map(int, target["b"].aminmax())}


def check_interrupted_calls(plane):
    replay, generator, target = plane.table("replay"), random.Random(0), make_weights(0)
    push_events = count_events(lambda: plane.push_weights(make_weights(1)))
    pull_events = count_events(lambda: plane.pull_weights(target))
    for _ in range(300):
        loaded_version, previous_version = target["step"], replay.version
        with interrupt_at(generator.randrange(push_events)) as tracer:
            plane.push_weights(make_weights(previous_version + 1))
        version = replay.version
        assert version in (previous_version, previous_version + 1), tracer.location
        with interrupt_at(generator.randrange(pull_events)) as tracer:
            plane.pull_weights(target)
        assert get_versions(target) in ({loaded_version}, {version}), tracer.location
        assert plane.pull_weights(target) == version and get_versions(target) == {version}
    for event_index in generator.sample(range(300), 25):
        with interrupt_at(event_index):
            plane.checkpoint(make_weights(event_index))
    plane.checkpoint("last")


def check_forked_children(plane):
    calls = [
        *(lambda name=name: getattr(plane, name) for name in ("running", "interrupted", "restored")),
        *(lambda name=name: getattr(plane, name)("replay") for name in ("keyed", "checkpoint")),
        lambda: plane.push_weights(make_weights(0)),
        lambda: plane.pull_weights({}),
        lambda: plane.log(step=1),
    ]
    assert plane.restored is None  # A cached value must not be returned either.
    for ending, expected_status in [("return", 0), ("exit", 3), ("raise", 1)]:
        if (pid := os.fork()) == 0:
            table = plane.table("replay")  # A worker's environment factory may look it up.
            for call in [*calls, table.sample, partial(table.add, {"number": 0})]:
                with pytest.raises(RuntimeError, match="forked child"):
                    call()
            signal.raise_signal(signal.SIGUSR1)
            if ending == "exit":
                sys.exit(3)
            if ending == "raise":
                raise LookupError("only the child fails")
            return
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == expected_status
    plane.table("replay").extend({"number": range(4)})
    plane.table("replay").sample(timeout=TIMEOUT_SECONDS)
    save(plane, "running", plane.running)


def check_interrupts_and_forks(plane):
    check_interrupted_calls(plane)
    check_forked_children(plane)


def test_interrupted_calls_and_forked_children_leave_a_working_plane(launch, job_file):
    job = launch([*LAUNCH, job_file(learner=check_interrupts_and_forks, owners=2, trace=True)])
    assert job.wait() == 0 and job.text.count("Traceback") == 1, job.text
    assert job.wait_for("running.learner0") == [True]


def pull_until_the_last_version(plane):
    version = 0
    while version < 20:
        previous_version = version
        version = plane.pull_weights(target := {}, min_version=version + 1, timeout=TIMEOUT_SECONDS)
        assert version > previous_version and get_versions(target) == {version}
    save(plane, "version", version)


def push_as_independent_learners(plane):
    if plane.rank > 0:
        assert [plane.push_weights({}) for _ in range(30)] == [0] * 30
    plane.comm.Barrier()
    if plane.rank > 0:
        assert plane.pull_weights({}, min_version=1) <= plane.push_weights({}) <= 20
        return
    for version in range(1, 21):
        assert plane.push_weights(make_weights(version, size=1 + version % 4 * 100_000)) == version
        time.sleep(0.01)


def test_four_nodes_get_complete_versions_and_the_last_one_before_the_job_ends(launch, job_file):
    """The fourth node gets its weights from the second."""
    need_mpich()
    path = job_file(
        actor=pull_until_the_last_version,
        learner=push_as_independent_learners,
        actors=4,
        learners=4,
        owners=4,
        learners_with={"independent": True},
    )
    job = launch([*on(12), *LAUNCH, path], env=TWO_NODES | {"MPIR_CVAR_NUM_CLIQUES": "4"}).succeed()
    assert "4 nodes" in job.text
    assert job.wait_for(*(f"version.actor{rank}" for rank in range(4))) == [20] * 4


def sample_after_a_failed_push(plane):
    with pytest.raises(ValueError, match="nothing to push") if plane.rank == 0 else nullcontext():
        plane.push_weights({})
    for version, name in enumerate(("epochs", "fifo")):
        queue = plane.table(name)
        plane.comm.Barrier()
        if plane.rank == 0:
            if version > 0:
                queue.extend({"number": [-1] * 4}, version=version - 1)
            queue.extend({"number": [version] * 4}, version=version)
        assert queue.sample(timeout=TIMEOUT_SECONDS)["number"].tolist() == [version] * 2
        assert queue.dropped == 4 * version
        plane.push_weights({"step": version})


def test_a_push_that_fails_on_the_first_learner_alone_makes_no_queue_rows_stale(launch, job_file):
    queue = NUMBERS | {"batch_size": 2, "max_staleness": 0}
    tables = {
        "epochs": queue | {"sampler": "epochs", "capacity": 4},
        "fifo": queue | {"sampler": "fifo", "capacity": 8},
    }
    path = job_file(learner=sample_after_a_failed_push, learners=2, owners=2, tables=tables)
    launch([*LAUNCH, path]).succeed()


def read_running_twice_in_long_steps(plane):
    replay, batch_count = plane.table("replay"), 0
    replay.add({"number": 1})
    with suppress(EOFError):
        while plane.running:
            replay.sample()
            batch_count += 1
            if batch_count == 1 and plane.rank == 0:
                replay.sample()  # which the other learner is then owed
                batch_count += 1
                signal.raise_signal(signal.SIGUSR1)
            if batch_count == 1:
                while not plane.interrupted:
                    time.sleep(0.01)
                time.sleep(0.2)  # The stop follows the signal's notice.
                assert plane.running
                time.sleep(1.2)
    save(plane, "batches", batch_count)


def test_a_learner_that_reads_running_twice_in_a_long_step_stops_with_the_others(launch, job_file):
    path = job_file(learner=read_running_twice_in_long_steps, learners=2, schedule={"prefetch": 4})
    first, second = launch([*LAUNCH, path]).succeed().wait_for("batches.learner0", "batches.learner1")
    assert first == second >= 2


def work_during_a_transfer(plane):
    replay = plane.table("replay")
    replay.add({"number": 1})
    plane.push_weights({"weight": torch.zeros(25_000_000 if plane.rank == 0 else 1)})
    for _ in range(200):
        replay.sample(timeout=TIMEOUT_SECONDS)
    plane.checkpoint()
    save(plane, "version", plane.pull_weights({}))


def test_batches_a_checkpoint_and_shutdown_do_not_wait_for_a_transfer_on_a_slow_link(
    on_slurm, launch, job_file
):
    """The weights would take 200 s to cross, which is longer than the launch's timeout."""
    path = job_file(learner=work_during_a_transfer, learners=2, owners=2, tables={"replay": NUMBERS})
    command = ["bash", HERE / "slurm_cluster.sh", "srun", "-N2", "-n4", "--mpi=pmi2", *LAUNCH, path]
    environment = {
        "RATES": "4mbit 4mbit",
        "GLOO_SOCKET_IFNAME": "eth0",
        "PATH": os.environ["PATH"] + ":/usr/sbin",
    }
    job = launch(command, env=TCP | environment, cold=True).succeed()
    assert job.wait_for("version.learner0", "version.learner1") == [1, 0]
