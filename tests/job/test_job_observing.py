"""Counters, the trace and the report, and a schedule that changes while the job runs."""

import json
import re
import time

import numpy as np
import pytest
from job_harness import LAUNCH, NUMBERS, TWO_NODES, Launch, need_mpich, on, save, write_job
from table.helpers import fields, numbers_in, rows

from conduit_hpc import cli

SLOW_STEPS = 32  # The schedule changes at the 24th, and must last until the counters are next written.
MARKUP = "<script>$loss{"


def last_counters(job):
    entries = map(json.loads, (job.output / "counters.jsonl").read_text().splitlines())
    return {entry["source"]: entry for entry in entries}


def sentence(job, capsys):
    assert cli.main(["report", str(job.succeed().output)]) == 0
    (found,) = re.findall('<p id="bottleneck">(.*)</p>', (job.output / "report.html").read_text())
    assert found in capsys.readouterr().out and found in job.text
    return found


def write_slowly(plane):
    while plane.running:
        time.sleep(plane.params["act"])
        plane.table("replay").extend({"number": np.arange(4)})


def learn_slowly(plane):
    for _ in range(30):
        plane.table("replay").sample()
        time.sleep(plane.params["learn"])


@pytest.mark.parametrize(("act", "learn", "role"), [(0.05, 0, "actors"), (0, 0.05, "learners")])
def test_the_report_blames_the_slow_role(launch, job_file, capsys, act, learn, role):
    tables, params = {"replay": NUMBERS | {"sampler": "fifo"}}, {"act": act, "learn": learn}
    job = launch([*LAUNCH, job_file(actor=write_slowly, learner=learn_slowly, tables=tables, params=params)])
    assert re.match(rf"The {role} are the bottleneck: .* raise {role}\.count", sentence(job, capsys))


def read_from_afar(plane):
    plane.table("replay").extend(rows(range(8), 50_000))
    for _ in range(150):
        plane.table("replay").sample()


@pytest.mark.host
def test_the_report_blames_the_link(launch, job_file, capsys):
    need_mpich()
    table = {"capacity": 8, "batch_size": 64, "fields": fields(50_000), "split": [[0, 0], [0, 1]]}
    path = job_file(learner=read_from_afar, owners=2, tables={"replay": table})
    job = launch([*on(3), *LAUNCH, path], env=TWO_NODES)
    assert re.match("The link between nodes is the bottleneck: .* placement.rows", sentence(job, capsys))
    delivered = last_counters(job)["owner 0"]["tables"]["replay"]["delivered"]
    assert delivered["rows"]["local"] == 0 and delivered["rows"]["network"] >= 150 * 64
    assert delivered["bytes"]["network"] == delivered["rows"]["network"] * (8 + 200_000 + 4 + 3)


def feed_the_queue(plane):
    for start in range(0, 8 * 403, 8):
        plane.table("queue").extend(rows(range(start, start + 8)))


def change_pace(plane):
    """Steps take no time, then so long that a deep prefetch is not worth having, and then none again."""
    replay, queue, drawn, queued = plane.table("replay"), plane.table("queue"), [], []
    replay.extend(rows(range(100)))
    replay.flush()
    for _ in range(3):
        plane.push_weights({"step": 0})
    for step, pause in enumerate([0] * 200 + [0.35] * plane.params["slow"] + [0.001] * 200):
        drawn += numbers_in(replay.sample())
        queued += numbers_in(queue.sample()) if step < 403 else []
        plane.log(step=step, **{MARKUP: step / 2})
        time.sleep(pause)
    save(plane, "seen", [drawn, queued + [number for batch in queue for number in numbers_in(batch)]])


@pytest.mark.xdist_group("observed")
class TestAJobThatChangesPace:
    @staticmethod
    def run(folder, device, slow, **settings):
        table = {"capacity": 100, "batch_size": 8, "fields": fields()}
        settings |= {
            "tables": {"replay": table, "queue": table | {"sampler": "fifo"}},
            "params": {"slow": slow},
        }
        path = write_job(folder, device, actor=feed_the_queue, learner=change_pace, **settings)
        return Launch([*LAUNCH, path], folder).succeed()

    @pytest.fixture(scope="class")
    @classmethod
    def job(cls, device, tmp_path_factory):
        return cls.run(tmp_path_factory.mktemp("observed"), device, SLOW_STEPS, trace=True, tensorboard=True)

    def test_the_schedule_follows_it_there_and_back(self, job):
        entries = map(json.loads, (job.output / "counters.jsonl").read_text().splitlines())
        schedules = [entry["tables"]["replay"]["schedule"] for entry in entries if "tables" in entry]
        depths = [schedule["delivery"]["prefetch"] for schedule in schedules]
        assert depths[0] > min(depths) < depths[-1]

    def test_what_is_delivered_is_what_no_overlap_delivers(self, job, device, tmp_path):
        ((drawn, queued),) = job.wait_for("seen.learner0")
        ((plain, _),) = self.run(tmp_path, device, 0, schedule={"overlap": False}).wait_for("seen.learner0")
        assert drawn[: len(plain)] == plain and queued == list(range(8 * 403))

    def test_the_counters_add_up(self, job, device):
        counters = last_counters(job)
        learner, queue = counters["learner 0"], counters["owner 0"]["tables"]["queue"]
        assert {name: call["count"] for name, call in learner["calls"].items()} == {
            "sample": 400 + SLOW_STEPS + 403 + 1,
            "write": 1,
            "flush": 1,
            "push": 3,
        }
        sample = learner["calls"]["sample"]
        assert 0 < sample["median"] <= sample["p99"] and sample["seconds"] < learner["seconds"] - 9
        assert counters["actor 0"]["calls"]["write"]["count"] == 403
        assert counters["actor 0"]["blocked"]["room"] > 5
        assert (
            queue["ingested"]["rows"]
            == queue["delivered"]["rows"]
            == {"local": 3224, "node": 0, "network": 0}
        )
        assert queue["drawn"]["rows"]["host" if device == "cpu" else "device"] == 3224
        assert counters["owner 0"]["tables"]["replay"]["staleness"] == {"mean": 3, "most": 3}

    def test_the_trace_has_every_call_and_its_spans_nest(self, job):
        events = json.loads((job.output / "trace.json").read_text())["traceEvents"]
        threads = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
        assert threads.keys() == {"actor 0", "learner 0", "owner 0"}
        for name, thread in threads.items():
            spans, ends = [event for event in events if event["ph"] == "X" and event["tid"] == thread], []
            for span in spans:
                ends = [end for end in ends if end > span["ts"] + 0.002]
                assert span["ts"] >= 0 and all(span["ts"] + span["dur"] <= end + 0.002 for end in ends)
                ends.append(span["ts"] + span["dur"])
            counters = last_counters(job)[name]
            for kind, summary in (counters.get("calls") or counters["work"]).items():
                durations = sorted(span["dur"] / 1e6 for span in spans if span["name"] == kind)
                assert len(durations) == summary["count"]
                assert summary["median"] == pytest.approx(durations[(len(durations) - 1) // 2], rel=0.05)

    def test_tensorboard_reads_the_scalars(self, job):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        points = EventAccumulator(str(job.output / "tensorboard")).Reload().Scalars(f"{MARKUP}/learner 0")
        steps = range(400 + SLOW_STEPS)
        assert [(point.step, point.value) for point in points] == [(step, step / 2) for step in steps]

    def test_the_report_fetches_nothing_and_keeps_text_as_text(self, job, tmp_path):
        with (job.output / "metrics.jsonl").open("a") as metrics:
            metrics.write('{"time": 17')
        assert cli.main(["report", str(job.output), "--output", str(tmp_path / "page.html")]) == 0
        page = (tmp_path / "page.html").read_text()
        assert (
            "<script" not in page and "&lt;script&gt;$loss{" in page and "100.0% of draws were local" in page
        )
        assert re.findall(r'(?:src|href)="(\w+)', page) == ["data"]


def test_a_folder_that_is_no_run_gets_a_message(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 2
    assert "is not the output of a job" in capsys.readouterr().err
