"""Checkpoints: resuming on other owners, kill -9, damage and a full disk."""

import json
import os
import random
import resource
import shutil
import signal
import sys
import time

import job_resuming
import psutil
import pytest
import torch
from job_harness import HERE, LAUNCH, Launch, save, write_job
from table import offline
from table.helpers import fields, numbers_in, rows
from table.test_table_finishing import ragged_numbers

from conduit_hpc import Table, cli

KILLS = int(os.environ.get("CONDUIT_TEST_KILLS", 3))


def checkpoints(output):
    return sorted(path.name for path in (output / "checkpoints").iterdir())


def resuming_job(folder, device, owners, learners, **table_settings):
    tables = {name: table | table_settings for name, table in job_resuming.TABLES.items()}
    roles = {
        "actor": job_resuming.actor,
        "learner": job_resuming.learner,
        "owners": owners,
        "learners": learners,
    }
    return Launch([*LAUNCH, write_job(folder, device, **roles, tables=tables, resume=True)], folder)


@pytest.mark.xdist_group("resuming")
class TestResuming:
    """Each start also checks on its ranks that it has all that the one before it had."""

    LAYOUTS = ((2, 2, {}), (2, 1, {}), (3, 2, {"split": [[1, 2], [0, 0], [1, 1]]}), (1, 1, {}))

    @pytest.fixture(scope="class")
    @classmethod
    def output(cls, device, tmp_path_factory):
        folder = tmp_path_factory.mktemp("resuming")
        offline.robomimic(folder / "data.hdf5")
        for owners, learners, settings in cls.LAYOUTS:
            resuming_job(folder, device, owners, learners, **settings).succeed()
        return folder / "output"

    def results(self, output):
        return [
            [
                json.loads((output / f"start{start}.learner{rank}.json").read_text())
                for rank in range(learners)
            ]
            for start, (_, learners, _) in enumerate(self.LAYOUTS)
        ]

    def test_a_queue_loses_and_repeats_nothing_and_keeps_its_order(self, output):
        steps = [
            step
            for learners in self.results(output)
            for step in zip(*(its["queued"] for its in learners), strict=True)
        ]
        left = Table.load(output, "queue")
        numbers = [n for step in steps for batch in step for n in batch] + ragged_numbers(
            left.sample(len(left))
        )
        assert numbers == list(range(json.loads((output / "written.actor0.json").read_text())))

    def test_rows_that_wait_for_a_generation_are_kept(self, output):
        first, second = (json.loads((output / f"generation{n}.learner0.json").read_text()) for n in (2, 3))
        assert sorted(first) == list(range(8)) and sorted(second) == list(range(8, 16))

    def test_the_limiter_counts_over_all_starts(self, output):
        sampled = sum(its["paced"] for learners in self.results(output) for its in learners)
        assert sampled == 2 * (8 * len(self.LAYOUTS) - 8) + 400

    def test_the_oldest_rows_are_still_the_ones_to_go(self, output):
        for start, (first, *_) in list(enumerate(self.results(output)))[1:]:
            assert len(first["rows"]) == 64 and min(first["rows"]) >= 50 * start + 50 - 64 - 10

    def test_seeds_differ_and_the_newest_two_checkpoints_are_kept(self, output):
        assert len({its["seed"] for learners in self.results(output) for its in learners}) == 6
        assert checkpoints(output) == ["000007", "000008"] and (output / "interrupted").exists()

    def test_inspect_summarises_the_newest(self, output, capsys):
        assert cli.main(["inspect", str(output)]) == 0
        text = capsys.readouterr().out
        assert (
            "000008" in text
            and "Weights: version 40. Restarts: 3." in text
            and "Every checksum holds" in text
        )
        assert "Table 'replay': 64 rows, for a capacity of 64; 200 written" in text


@pytest.mark.host
def test_a_version_1_checkpoint_resumes(tmp_path):
    """It is the first start of `job_resuming` on two owners. Never write it anew."""
    shutil.copytree(HERE / "version_1", tmp_path / "output")
    offline.robomimic(tmp_path / "data.hdf5")
    (result,) = resuming_job(tmp_path, "cpu", 1, 1).succeed().wait_for("start1.learner0")
    assert [number for batch in result["queued"] for number in batch] == list(range(56, 84))


WIDTH = 20_000
CHAIN = {"queue": {"capacity": 64, "batch_size": 8, "sampler": "fifo", "fields": fields(WIDTH)}}


def pass_rows_on(plane):
    """Every row that is taken comes back 64 higher. It spends most of its time saving."""
    queue, step, weights = plane.table("queue"), plane.restored or 0, {}
    assert plane.pull_weights(weights) == step and (not step or (weights["step"] == step).all())
    if not step:
        queue.extend(rows(range(64), WIDTH))
    save(plane, "started", step)
    for step in range(step + 1, step + 1 + int(os.environ["CONDUIT_TEST_STEPS"])):  # noqa: B020
        numbers = numbers_in(queue.sample())
        assert numbers == list(range(8 * step - 8, 8 * step))
        queue.extend(rows([number + 64 for number in numbers], WIDTH))
        plane.push_weights({"step": torch.full([1000], step)})
        plane.checkpoint(step)
        save(plane, "saved", step)


@pytest.mark.timeout(120 + 30 * KILLS)
def test_kill_9_at_a_random_moment_ends_the_job_and_leaves_a_whole_checkpoint(tmp_path, device):
    chance, output, saved = random.Random(0), tmp_path / "output", 0
    for run in range(KILLS + 1):
        settings = {"tables": CHAIN, "resume": True}
        job = Launch(
            [
                *LAUNCH,
                write_job(tmp_path, device, learner=pass_rows_on, owners=chance.randint(1, 2), **settings),
            ],
            tmp_path,
            env={
                "CONDUIT_TEST_STEPS": str(10**6 if run < KILLS else 1)
            },  # not a param, which must not change
            cold=True,
        )
        try:
            if run % 5 == 4 and run < KILLS:  # while it starts
                time.sleep(chance.uniform(0, 4))
            else:
                assert job.wait_for("started.learner0")[0] >= saved
            if run == KILLS:
                job.succeed()
                break
            time.sleep(chance.uniform(0.05, 0.6))
            ranks_and_launchers = [its for its in job.processes() if "-IS" not in its.cmdline()]
            victim = chance.choice(sorted(ranks_and_launchers, key=psutil.Process.create_time))
            files = job.shared_files()
            victim.kill()
            job.until(
                lambda job=job: job.process.poll() is not None and not job.processes(), "the end", seconds=15
            )
            assert (
                job.process.returncode
                and "AssertionError" not in job.text
                and "cannot resume" not in job.text
            )
            assert not [file for file in files if file.exists()]
        finally:
            job.kill()
        (output / "started.learner0.json").unlink(missing_ok=True)
        saved = json.loads(mark.read_text()) if (mark := output / "saved.learner0.json").exists() else 0
    assert saved and len(checkpoints(output)) == 2


def save_on_a_full_disk(plane):
    plane.table("queue").extend(rows(range(64), WIDTH))
    plane.checkpoint("first")
    ranks = psutil.Process().parent().children()
    for limit in (100_000, resource.RLIM_INFINITY):
        for rank in ranks:
            rank.rlimit(
                resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY)
            ) if rank.pid != os.getpid() else None
        try:
            plane.checkpoint("second")
        except OSError as error:
            save(plane, "fault", [str(error), checkpoints(plane.output)])


def tell_state(plane):
    save(plane, "state", [plane.restored, len(plane.table("queue"))])
    for _ in range(plane.params["saves"]):
        plane.checkpoint("other")


def test_a_full_disk_damage_and_a_new_job_cost_no_earlier_checkpoint(tmp_path, device):
    def run(learner, **settings):
        return Launch(
            [*LAUNCH, write_job(tmp_path, device, learner=learner, owners=2, tables=CHAIN, **settings)],
            tmp_path,
            cold=learner is save_on_a_full_disk,
        )

    ((fault, kept),) = run(save_on_a_full_disk).succeed().wait_for("fault.learner0")
    assert "cannot save a checkpoint" in fault and "File too large" in fault and kept == ["000001"]

    folder = tmp_path / "output" / "checkpoints"
    with (folder / "000002" / "owner-1.h5").open("r+b") as file:
        file.seek(1_000_000)
        file.write(b"damage")
    message = run(tell_state, resume=True).refusal(lines=2)
    assert (
        "owner-1.h5' is damaged" in message and "checksum" in message and "Move that folder away" in message
    )
    (folder / "000002").rename(folder / "damaged")
    assert run(tell_state, resume="output", params={"saves": 0}).succeed().wait_for("state.learner0") == [
        ["first", 64]
    ]

    before = {path: path.read_bytes() for path in (folder / "000001").iterdir()}
    assert run(tell_state, params={"saves": 3}).succeed().wait_for("state.learner0") == [[None, 0]]
    assert checkpoints(folder.parent) == ["000001", "000003", "000004", "damaged"]
    assert before == {path: path.read_bytes() for path in before}


def save_the_rate(plane):
    save(plane, "restored", plane.restored)
    plane.checkpoint(plane.params["rate"])
    while plane.params.get("stays") and plane.running:
        time.sleep(0.01)


def test_the_runs_of_a_sweep_in_one_output_neither_meet_nor_resume_each_other(tmp_path, device):
    def run(rate, resume=False, **more):
        params, output = {"rate": rate, **more}, str(tmp_path / "output")
        path = write_job(tmp_path, device, learner=save_the_rate, params=params, resume=resume, output=output)
        return Launch([*LAUNCH, path], tmp_path)

    run(1).succeed(), run(2).succeed()
    assert run(1, resume=True).succeed().wait_for("restored.learner0") == [1]
    assert run(2, resume=True).succeed().wait_for("restored.learner0") == [2]
    (tmp_path / "output" / "restored.learner0.json").unlink()
    assert "differs in params.rate" in run(3, resume=True).refusal()
    running = run(3, resume="output", stays=True)
    try:
        assert running.wait_for("restored.learner0") == [2]
        assert (
            "a running job writes to"
            in Launch([*LAUNCH, tmp_path / "job.yaml", "resume=false"], tmp_path / "other").refusal()
        )
    finally:
        running.kill()


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("sac_pendulum", ["params.steps=1500", "params.hidden=[16]"]),
        ("ppo_cartpole", ["params.steps=10_240", "params.save_seconds=0"]),
    ],
)
def test_an_agent_saves_at_sigterm_and_goes_on_from_there(tmp_path, device, name, overrides):
    command = [*LAUNCH, name, "output=output", "resume=true", f"learners.device={device}", *overrides]
    metrics, job = tmp_path / "output" / "metrics.jsonl", Launch(command, tmp_path)

    def steps():
        lines = metrics.read_text().splitlines() if metrics.exists() else []
        return [json.loads(line)["scalars"]["steps"] for line in lines]

    job.until(lambda: max(steps(), default=0) >= 400, "some steps")
    job.process.send_signal(signal.SIGTERM)
    assert (job.succeed().output / "interrupted").exists()
    before = steps()
    assert (
        "resuming from" in Launch(command, tmp_path).succeed().text
        and not (job.output / "interrupted").exists()
    )
    after, total = steps()[len(before) :], int(overrides[0].partition("=")[2])
    assert before[-1] - 512 <= after[0] < total - 300 and total - 1000 <= after[-1] <= total


def test_a_forked_worker_still_ends_at_sigterm(launch):
    script = """
import multiprocessing, time
from conduit_hpc.plane import signals
signals.on_stop()
(worker := multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))).start()
time.sleep(0.5)
worker.terminate()
worker.join()
assert worker.exitcode == -15
"""
    launch([sys.executable, "-c", script]).succeed()
