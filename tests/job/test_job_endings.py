"""How jobs end: by a signal, by a return, by a failure and by `kill -9`."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as distributed
from job_harness import LAUNCH, NUMBERS, Launch, need_mpich, on, save, write_job

NOBODY = 65534


def write_while_running(plane):
    while plane.running:
        plane.table("replay").add({"number": 1})
        time.sleep(0.002)


def sample_until_stopped(plane):
    plane.table("replay").add({"number": 1})
    plane.table("replay").sample()
    save(plane, "pid", os.getpid())
    for _ in plane.table("replay"):
        time.sleep(0.01)


def overfill_then_wait_for_weights(plane):
    plane.table("queue").extend({"number": torch.arange(10_000)})
    save(plane, "end", [plane.pull_weights({}, min_version=1), plane.running])


def iterate_at_unequal_speeds(plane):
    replay, taken = plane.table("replay"), 0
    replay.add({"number": 1})
    for taken, _ in enumerate(replay, 1):
        time.sleep(0.02 * plane.rank)
        if plane.rank and taken % 3 == 0:
            replay.flush()
        if taken == 20:
            save(plane, "ready", True)
    with pytest.raises(EOFError):
        replay.sample()
    save(plane, "end", [taken, plane.running])


def test_sigusr1_ends_every_wait_and_stops_the_learners_after_the_same_batch(launch, job_file):
    path = job_file(
        actor=overfill_then_wait_for_weights,
        learner=iterate_at_unequal_speeds,
        learners=2,
        owners=2,
        tables={"replay": NUMBERS, "queue": NUMBERS | {"sampler": "fifo"}},
    )
    job = launch([*LAUNCH, path])
    job.wait_for("ready.learner0", "ready.learner1")
    job.process.send_signal(signal.SIGUSR1)
    actor, fast, slow = job.succeed().wait_for("end.actor0", "end.learner0", "end.learner1")
    assert actor == [0, False] and fast == slow and not fast[1]


def reduce_while_running(plane):
    replay, queue, taken = plane.table("replay"), plane.table("queue"), 0
    replay.add({"number": 1})
    with suppress(EOFError):  # The stop may come while `sample` waits.
        while plane.running:
            queue.extend({"number": torch.arange(4)})
            distributed.all_reduce(replay.sample()["number"] + queue.sample()["number"])
            time.sleep(0.02 * plane.rank)
            if (taken := taken + 1) == 20:
                save(plane, "ready", True)
    save(plane, "end", taken)


def test_learners_that_reduce_while_running_all_leave_after_the_same_step(launch, job_file):
    tables = {"replay": NUMBERS, "queue": NUMBERS | {"sampler": "fifo"}}
    job = launch(
        [*on(4), *LAUNCH, job_file(learner=reduce_while_running, learners=2, owners=2, tables=tables)]
    )
    job.wait_for("ready.learner0", "ready.learner1")
    job.process.send_signal(signal.SIGUSR1)
    fast, slow = job.succeed().wait_for("end.learner0", "end.learner1")
    assert fast == slow >= 20


def stop_before_the_other_has_sampled(plane):
    replay, taken = plane.table("replay"), 0
    replay.add({"number": 1})
    if plane.rank:
        plane.comm.Barrier()
    with suppress(EOFError):
        while plane.running:
            replay.sample()
            taken += 1
            signal.raise_signal(signal.SIGUSR1)
    if not plane.rank:
        time.sleep(0.2)  # for the notice to reach the other
        plane.comm.Barrier()
    save(plane, "end", taken)


def test_a_learner_that_starts_after_the_stop_still_gets_as_many_batches(launch, job_file):
    job = launch([*LAUNCH, job_file(learner=stop_before_the_other_has_sampled, learners=2)])
    early, late = job.succeed().wait_for("end.learner0", "end.learner1")
    assert early == late > 0


def first_learner_leaves(plane):
    taken = 0
    for taken, _ in enumerate(plane.table("replay"), 1):
        if (plane.rank, taken) == (0, 10):
            sys.exit()
        time.sleep(0.02 * (plane.rank == 2))
    save(plane, "end", taken)


def write_until_the_learners_are_done(plane):
    write_while_running(plane)
    save(plane, "end", len(list(plane.output.glob("end.learner*.json"))))


def test_when_one_learner_leaves_the_others_stop_together_and_then_the_actors(launch, job_file):
    path = job_file(actor=write_until_the_learners_are_done, learner=first_learner_leaves, learners=3)
    job = launch([*LAUNCH, path]).succeed()
    fast, slow, done = job.wait_for("end.learner1", "end.learner2", "end.actor0")
    assert fast == slow >= 10 and done == 2


def never_check_running(plane):
    try:
        while True:
            with suppress(Exception):
                plane.pull_weights({}) if plane.rank else plane.table("replay").add({"number": 1})
            time.sleep(0.01)
    finally:
        save(plane, "end", plane.running)


def take_one_batch(plane):
    save(plane, "end", len(plane.table("replay").sample()["number"]))


@pytest.mark.xdist_group("stubborn")
class TestActorsThatNeverCheckRunning:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, device, tmp_path_factory):
        folder = tmp_path_factory.mktemp("stubborn")
        path = write_job(folder, device, actor=never_check_running, learner=take_one_batch, actors=2)
        job = Launch([*LAUNCH, path], folder)
        yield job
        job.kill()

    def test_one_that_writes_is_ended(self, job):
        assert job.wait_for("end.learner0", "end.actor0") == [4, False]

    def test_one_that_only_pulls_weights_is_ended(self, job):
        job.wait_for("end.actor0")
        assert job.wait_for("end.actor1", seconds=15) == [False]
        job.succeed()


def fail(plane):
    raise LookupError("the simulator broke")


def wait_for_a_batch(plane):
    plane.table("replay").sample()


def test_a_failing_rank_ends_the_job_with_its_traceback(launch, job_file):
    job = launch([*LAUNCH, job_file(actor=fail, learner=wait_for_a_batch)], cold=True)
    assert job.wait() != 0
    assert "actor 0 failed" in job.text and "in fail\n" in job.text, job.text
    assert job.text.count("LookupError: the simulator broke") == 1


def vanish(plane):
    save(plane, "vanishing", True)
    os._exit(0)


def test_a_rank_that_exits_without_a_word_fails_the_job(launch, job_file):
    job = launch([*LAUNCH, job_file(learner=vanish)], cold=True)
    job.wait_for("vanishing.learner0")
    assert job.wait() != 0, job.text


def wait_for_weights(plane):
    plane.pull_weights({}, min_version=1)


def test_a_job_in_which_every_client_waits_fails_and_says_what_for(launch, job_file):
    job = launch([*LAUNCH, job_file(actor=wait_for_weights, learner=wait_for_a_batch, owners=2)])
    assert job.wait() != 0 and "deadlock" in job.text, job.text
    assert "actor 0 waits for version 1 of the weights" in job.text
    assert "learner 0 waits for a batch of 4 from table 'replay', which holds 0 of 64 rows" in job.text


@pytest.mark.parametrize("victim", ["rank", "mpiexec", "launcher"])
def test_kill_9_leaves_no_process_and_no_shared_file(launch, job_file, victim):
    job = launch([*LAUNCH, job_file(learner=sample_until_stopped, owners=2)], cold=True)
    (rank,) = job.wait_for("pid.learner0")
    launcher, files = psutil.Process(job.process.pid), job.shared_files()
    assert len(job.processes()) >= 5
    {"rank": psutil.Process(rank), "mpiexec": launcher.children()[-1], "launcher": launcher}[victim].kill()
    assert job.wait() != 0
    assert not [file for file in files if file.exists()]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")
def test_another_user_cannot_open_the_shared_memory(launch, job_file):
    def can_open(path, user):
        return not subprocess.run(["head", "-c1", path], user=user, cwd="/", capture_output=True).returncode

    job = launch([*LAUNCH, job_file(learner=sample_until_stopped)], cold=True)
    job.wait_for("pid.learner0")
    paths = []
    for process in job.processes():
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                paths += [path] * os.readlink(path).startswith("/memfd:conduit")
    assert len(paths) >= 3 and can_open("/dev/zero", NOBODY)
    for path in paths:
        assert can_open(path, 0) and not can_open(path, NOBODY) and path.stat().st_mode & 0o077 == 0
    assert not [file for file in job.shared_files() if file.exists() and file.stat().st_mode & 0o077]


def test_a_job_that_is_killed_while_mpi_starts_leaves_no_shared_file(launch, job_file):
    need_mpich()
    job, files = launch([*LAUNCH, job_file(learner=sample_until_stopped, owners=2)], cold=True), []
    while job.process.poll() is None and not (
        files := [file for file in job.shared_files() if file.exists()]
    ):
        if (job.output / "pid.learner0.json").exists():
            pytest.skip("the moment has passed")
    job.process.kill()
    assert job.wait() != 0 and files and not [file for file in files if file.exists()]
