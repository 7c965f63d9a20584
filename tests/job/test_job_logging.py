"""Logs and counters: they never end or stall a job, their figures are right, and user text stays text."""

import errno
import json
import os
import random
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from job_harness import LAUNCH, NUMBERS, Launch, save, write_job

from conduit_hpc import cli
from conduit_hpc.observe import background, files, run_log
from conduit_hpc.observe.meter import Meter, clock
from conduit_hpc.observe.progress import encode_scalars
from conduit_hpc.observe.terminal import TERMINAL_VARIABLE

CONTROL_KEY = "loss\n\x1b[2J\r\x9b\u202e\ud800é"
ESCAPED_KEY = r"loss\n\x1b[2J\r\x9b\u202e\ud800é"
WAIT_TIMEOUT_SECONDS = 60


def wait_until(predicate):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_tensorboard_values(directory, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [point.value for point in EventAccumulator(str(directory)).Reload().Scalars(tag)]


def test_files_stay_parseable_and_recover_after_a_full_disk(tmp_path, monkeypatch, capfd):
    (tmp_path / "metrics.jsonl").write_bytes(encode_scalars("actor 0", {"step": 0}) + b'\n{"time": 17')
    write, is_full, failed_paths = os.write, threading.Event(), set()

    def write_to_full_disk(descriptor, content):
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if not (is_full.is_set() and path.is_relative_to(tmp_path)):
            return write(descriptor, content)
        write(descriptor, content[:7])
        failed_paths.add(path)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "write", write_to_full_disk)
    log = run_log.RunLog(tmp_path, {"run": "a"}, tensorboard=True)
    wait_until((tmp_path / "counters.jsonl").exists)
    is_full.set()
    log.submit_line(encode_scalars("actor 0", {"step": 1}))
    wait_until(lambda: len(failed_paths) == 2)
    log.write_file("traffic.json", ['{"replay": []}'])
    is_full.clear()
    log.submit_line(encode_scalars("actor 0", {"step": 2}))
    log.close()
    assert [entry["scalars"]["step"] for entry in read_entries(tmp_path / "metrics.jsonl")] == [0, 2]
    assert read_tensorboard_values(tmp_path / "tensorboard", "step/actor 0") == [2]
    assert sorted(os.listdir(tmp_path)) == ["counters.jsonl", "metrics.jsonl", "run.json", "tensorboard"]
    assert capfd.readouterr().err.count("conduit: ") == 1


def test_a_stalled_file_system_blocks_no_caller_and_memory_is_bounded(tmp_path, monkeypatch, capfd):
    is_released, append = threading.Event(), files.RecordFile.append

    def append_after_release(file, records):
        is_released.wait(WAIT_TIMEOUT_SECONDS)
        append(file, records)

    monkeypatch.setattr(files.RecordFile, "append", append_after_release)
    monkeypatch.setattr(run_log, "FILE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(background, "MAX_QUEUED_SIZE", 1000)
    log = run_log.RunLog(tmp_path, {}, tensorboard=False)
    try:
        for step in range(5000):
            log.submit_line(encode_scalars("actor 0", {"step": step}))
        log.write_file("traffic.json", ["{}"])
        log.close()
        assert not os.listdir(tmp_path)
    finally:
        is_released.set()
    assert log._file_writer.close(WAIT_TIMEOUT_SECONDS)
    assert 0 < len(read_entries(tmp_path / "metrics.jsonl")) < 100
    assert capfd.readouterr().err.count("conduit: ") == 1


@pytest.mark.parametrize("columns", ["0", "200"])
def test_control_characters_in_a_key_are_shown_escaped(tmp_path, monkeypatch, capfd, columns):
    monkeypatch.setenv(TERMINAL_VARIABLE, columns)
    log = run_log.RunLog(tmp_path, {}, tensorboard=True)
    log.submit_line(encode_scalars("actor 0", {CONTROL_KEY: 1, "step": 1e308}))
    log.close()
    assert f"{ESCAPED_KEY} 1" in capfd.readouterr().err
    assert CONTROL_KEY in read_entries(tmp_path / "metrics.jsonl")[0]["scalars"]
    assert read_tensorboard_values(tmp_path / "tensorboard", f"{ESCAPED_KEY}/actor 0") == [1]


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_calls_count_once(seed):
    generator, meter, is_covered = random.Random(seed), Meter(), np.zeros(101_000, bool)
    meter.begin()
    origin = clock()
    for end in sorted(generator.sample(range(1000, len(is_covered)), 3000)):
        start = end - generator.choice([1, 5, 20, 20, 20, generator.randrange(300)])
        meter.note(generator.choice(["sample", "write"]))(origin + start, origin + end)
        is_covered[start:end] = True
    assert (meter.seconds("sample") + meter.seconds("write")) * 1e9 == pytest.approx(is_covered.sum())


def test_a_long_wait_that_contains_many_calls_counts_once():
    meter = Meter()
    meter.begin()
    origin = clock()
    for start in range(origin, origin + 10**10, 10**6):
        meter.note("write")(start, start + 300_000)
    meter.note("sample")(origin + 5 * 10**9, origin + 10**10)
    assert meter.seconds("write") == pytest.approx(3)
    assert meter.seconds("sample") == pytest.approx(3.5, rel=0.01)


def sample_from_two_threads(plane):
    table = plane.table(["first", "second"][plane.rank])

    def sample_batches():
        with pytest.raises(TimeoutError):
            table.sample(timeout=1)

    threads = [threading.Thread(target=sample_batches) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    table.extend({"number": np.arange(8)})
    for step in range(300):
        table.sample()
        extreme = [1e308, -1e308, float("nan"), float("inf")][step % 4]
        plane.log(step=step, extreme=extreme, tiny=5e-324 * (step % 2), **{CONTROL_KEY: step})
    plane.log(step=1.7e308, tiny=0)


@pytest.mark.xdist_group("logging")
class TestIndependentLearnersWithThreads:
    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, device, tmp_path_factory):
        directory = tmp_path_factory.mktemp("logging")
        settings = {"tables": {"first": NUMBERS, "second": NUMBERS}, "learners_with": {"independent": True}}
        path = write_job(
            directory, device, learner=sample_from_two_threads, learners=2, owners=2, trace=True, **settings
        )
        return Launch([*LAUNCH, path], directory).succeed()

    def test_every_owners_lines_arrive_in_order(self, job):
        entries = read_entries(job.output / "metrics.jsonl")
        for source in ("learner 0", "learner 1"):
            steps = [entry["scalars"]["step"] for entry in entries if entry["source"] == source]
            assert steps == [*range(300), 1.7e308]
        events = json.loads((job.output / "trace.json").read_text())["traceEvents"]
        assert sum(event["name"] == "sample" for event in events) == 2 * 302

    def test_the_figures_are_right(self, job):
        counters = {entry["source"]: entry for entry in read_entries(job.output / "counters.jsonl")}
        for learner in (counters["learner 0"], counters["learner 1"]):
            assert 1 <= sum(call["seconds"] for call in learner["calls"].values()) <= learner["seconds"]
        assert 600 <= int(job.text.rpartition("| batches ")[2].split()[0]) < 700

    @pytest.mark.filterwarnings("error::RuntimeWarning")
    def test_the_report_has_extreme_values_and_escaped_keys(self, job):
        with (job.output / "metrics.jsonl").open() as source:
            last_entry = json.loads(source.readlines()[-1])
        shutil.copytree(job.output, copy := job.output.with_name("copy"))
        with (copy / "metrics.jsonl").open("a") as metrics:
            print(json.dumps(last_entry | {"scalars": {"step": np.nan, "extreme": -np.inf}}), file=metrics)
        assert cli.main(["report", str(copy)]) == 0
        page = (copy / "report.html").read_text(encoding="utf-8")
        assert all(f"<figcaption>{name}<" in page for name in ("extreme", "tiny", ESCAPED_KEY))


def remove_output_and_flood_stderr(plane):
    plane.log(step=0)
    wait_until((plane.output / "counters.jsonl").exists)
    plane.output.rename(plane.output.with_name("moved"))
    plane.output.touch()
    for _ in range(300):
        os.write(2, b"x" * 1000 + b"\n")
        plane.log(step=1)
    plane.output = plane.output.with_name("moved")
    save(plane, "finished", True)


@pytest.mark.parametrize(
    "redirection",
    ["2>&-", "2>/dev/full", "2> >(true)", "2<>stalled"],
    ids=["closed", "full", "broken", "stalled"],
)
def test_a_job_ends_normally_without_its_output_and_stderr(launch, job_file, redirection):
    path = job_file(learner=remove_output_and_flood_stderr, owners=2, trace=True, tensorboard=True)
    job = launch(["bash", "-c", f'mkfifo stalled; "$@" {redirection}', "-", *LAUNCH, path])
    job.until(lambda: job.process.poll() is not None, "the launcher to exit")
    assert job.process.returncode == 0 and (job.output.with_name("moved") / "finished.learner0.json").exists()
