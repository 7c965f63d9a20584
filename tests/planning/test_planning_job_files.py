"""Job files and overrides, up to the point where ranks would start."""

import math
import subprocess
import sys

import pytest

from conduit_hpc import config
from conduit_hpc.planning.job import JobError

JOB = """\
learners: {count: 2, run: "agent:learner"}
tables:
  replay: &replay
    capacity: 1_000_000
    batch_size: 256
    sampler: prioritized
    fields: {obs: {shape: [4], dtype: float32}}
"""


@pytest.fixture
def load(tmp_path):
    def load(text=JOB, *overrides):
        (path := tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load(path, overrides)[0]

    return load


def test_a_file_gives_its_folder_and_names_its_output(load, tmp_path):
    job = load(JOB + "params:\n")
    assert (job.output, job.actors.count, job.learners.count, job.params) == ("runs/mine", 0, 2, {})
    assert config.load(tmp_path / "mine.yaml") == (job, tmp_path.resolve())


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(text, 1_000_000) for text in ("1e6", "1E+6", "1_000_000", "1.0e6", "0xF4240")],
        *[("3e-4", 3e-4), ("-2.5e-1", -0.25), (".5", 0.5), ("1.0", 1.0), ("1e30", 1e30), ("010", 10)],
        *[("-.inf", -math.inf), ("true", True), ("null", None), ("[1e3, a]", [1000, "a"]), ("'1e6'", "1e6")],
        *[(text, text) for text in ("1:30", "1e", "1.2.3", "2024-01-01", "a=b", "CartPole-v1")],
    ],
)
def test_values_mean_the_same_in_a_file_and_in_an_override(load, text, value):
    for job in load(f"{JOB}params:\n  x: {text}\n"), load(JOB, f"params.x={text}"):
        assert job.params["x"] == value and type(job.params["x"]) is type(value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_byte_order_marks_and_line_ends_change_nothing(load, encoding, newline):
    text = JOB + "params: {name: é}\n"
    assert load(text.replace("\n", newline).encode(encoding)) == load(text)


def test_keys_that_yaml_would_read_as_booleans_stay_names(load):
    assert load(JOB + "params: {on: 1, no: 2}").params == {"on": 1, "no": 2}


def test_an_override_changes_one_user_of_an_anchor(load):
    text = JOB + "  copy: *replay\n  merged: {<<: *replay, capacity: 5}\n"
    tables = load(text, "tables.copy.fields.obs.shape=[9]").tables.values()
    assert [table.capacity for table in tables] == [1_000_000, 1_000_000, 5]
    assert [table.fields["obs"]["shape"] for table in tables] == [[4], [9], [4]]


def test_overrides_apply_in_order_and_open_up_short_forms(load):
    job = load(JOB, "seed=1", "seed=2", "tables.replay.sampler.alpha=0.5", "actors.count=3", "output=007")
    assert (job.seed, job.actors.count, job.output) == (2, 3, "007")
    assert job.tables["replay"].sampler == {"kind": "prioritized", "alpha": 0.5}


def test_overrides_leave_the_callers_mapping_alone():
    settings = {"tables": {"replay": {"capacity": 8, "batch_size": 2, "fields": {}}}}
    job, folder = config.load(settings, ["tables.replay.capacity=9"])
    assert (job.tables["replay"].capacity, settings["tables"]["replay"]["capacity"], folder) == (9, 8, None)


BAD_FILES = {
    r"unknown key 'learner' \(did you mean learners\?\)": JOB.replace("learners", "learner"),
    r"^unknown key 'tables.replay.capacty' \(did you mean capacity": JOB.replace("capacity", "capacty"),
    r"unknown key 'schedule.zzz' \(known: overlap": JOB + "schedule: {zzz: 1}",
    "'learners' is repeated, on lines 1 and 8": JOB + "learners: {}",
    "'capacity' is repeated, on lines 4 and 8": JOB + "    'capacity': 5",
    "'lr' is repeated": JOB + "params: {deep: [{lr: 1, lr: 2}]}",
    "'tables' is missing": "seed: 1",
    "'tables.replay.batch_size' is missing": JOB.replace("    batch_size: 256\n", ""),
    "actors: should be a mapping": JOB + "actors: 4",
    "job file is a mapping": "",
    "a job file is a mapping": "- tables",
    "mine.yaml, line 8": JOB + "\tseed: 1",
    "undefined alias": JOB + "params: *absent",
    "single document": JOB + "---\nseed: 1",
    "mine.yaml": b"\x80\x04\x95 not text",
    "python/object": JOB + "params: !!python/object/apply:os.getpid []",
    "unhashable": JOB + "params: {[1]: 2}",
    r"\b5\b": JOB + "5: 1",
}


@pytest.mark.parametrize(("message", "text"), BAD_FILES.items(), ids=list(BAD_FILES))
def test_a_bad_file_is_refused_in_one_line(load, message, text):
    with pytest.raises(JobError, match=message) as refusal:
        load(text)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "override",
    [
        *(f"tables.replay.capacity={value}" for value in (0, -1, 1.5, "true", "many", ".inf", ".nan", "")),
        *[
            "learners.count=0",
            "learners.device=tpu",
            "owners.count=0",
            "owners.rma=yes",
            "seed=-1",
            "output=",
        ],
        *["schedule.prefetch=1000", "schedule.overlap=maybe", "learners.cuont=1", "learners.count.x=1"],
        *["seed", "=1", "params..x=1", "params.x=[1", "tables={}"],
    ],
)
def test_a_bad_override_is_refused_by_its_key(load, override):
    with pytest.raises(JobError) as refusal:
        load(JOB, override)
    assert (override.partition("=")[0] or override) in str(refusal.value)


def test_a_missing_file_or_a_folder_is_refused_by_name(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(JobError, match=path.name):
            config.load(path)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (JOB + "sead: 1", ["job.yaml"], "did you mean seed?"),
        (JOB + "tables: {}", ["job.yaml"], "'tables' is repeated"),
        (JOB, ["job.yaml", "learners.count=two"], "learners.count"),
        (JOB, ["absent.yaml"], "no job file 'absent.yaml'"),
    ],
    ids=["unknown key", "repeated key", "bad override", "no file"],
)
def test_the_command_prints_one_message_and_exits_with_2(tmp_path, text, arguments, message):
    (tmp_path / "job.yaml").write_text(text)
    command = [sys.executable, "-m", "conduit_hpc.launch", *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "") and line.startswith("conduit: ") and message in line
