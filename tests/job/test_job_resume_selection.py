"""Which checkpoint `resume` selects, on manifests alone."""

import dataclasses
import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from job_harness import HERE, LAUNCH, NUMBERS, Launch, save, write_job
from xxhash import xxh3_64_hexdigest

from conduit_hpc import cli, config
from conduit_hpc.plane import shelf
from conduit_hpc.plane.identity import compute_param_digests, compute_version_1_digest
from conduit_hpc.plane.origin import find_origin, lock_directory
from conduit_hpc.planning.job import JobError

VERSION_1_PARAMS = {"lr": 0.1, "layers": [1, 2]}
VERSION_1_DIGEST = 2610043996  # which the release that wrote version 1 computed for these params


def build_manifest(**entries):
    manifest = json.loads((HERE / "version_1/checkpoints/000002/manifest.json").read_text())
    del manifest["checksum"]
    return manifest | {"tables": {"replay": manifest["tables"]["replay"]}} | entries


def load_job(*overrides, **settings):
    return config.load_whole({"tables": {"replay": NUMBERS}, "resume": True} | settings, overrides)[0]


def start_run(output_directory, checkpoint_count=0, **settings):
    """Return the origin of a start that then saves `checkpoint_count` checkpoints."""
    output_directory.mkdir(exist_ok=True)
    origin = find_origin(load_job(**settings), output_directory)
    manifest = build_manifest(**origin.build_manifest_entries())
    del manifest["version"]
    for _ in range(checkpoint_count):
        shelf.finish(shelf.begin(output_directory), manifest)
    return origin


def write_version_1_checkpoint(output_directory, number, **entries):
    manifest = build_manifest(**entries)
    (directory := output_directory / "checkpoints" / f"{number:06}").mkdir(parents=True)
    checksum = xxh3_64_hexdigest(json.dumps(manifest).encode())
    (directory / "manifest.json").write_text(json.dumps(manifest | {"checksum": checksum}))


def list_checkpoint_numbers(output_directory):
    return sorted(int(path.name) for path in (output_directory / "checkpoints").iterdir())


def test_true_selects_by_seed_and_params_and_retention_keeps_other_runs(tmp_path):
    assert start_run(tmp_path, 3, seed=1, params={"lr": 1}).path is None
    assert start_run(tmp_path, 3, seed=2, params={"lr": 1}).path is None
    start_run(tmp_path, 1, seed=1, params={"lr": 2}, resume=False)
    assert start_run(tmp_path, seed=2, params={"lr": 1}).path.name == "000006"
    larger_table = {"replay": NUMBERS | {"capacity": 99, "transform": lambda batch: batch}}
    assert start_run(tmp_path, 2, seed=1, params={"lr": 1.0}, tables=larger_table).path.name == "000003"
    assert list_checkpoint_numbers(tmp_path) == [5, 6, 7, 8, 9]


def test_a_save_deletes_abandoned_partial_checkpoints_and_not_another_jobs(tmp_path):
    for name in ("000001.part", "000002.part"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
    with ExitStack() as other_job:
        lock_directory(tmp_path / "checkpoints/000001.part", other_job)
        start_run(tmp_path, 1)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["000001.part", "000002"]


def test_other_params_are_rejected_with_the_keys_and_a_path_that_accepts_them(tmp_path):
    output_directory = tmp_path / "my output"
    start_run(output_directory, 2, params={"same": 0, "optimizer": {"lr": 1, "eps": 1}, "removed": 1})
    (output_directory / "interrupted").touch()
    params = {"same": 0, "optimizer": {"lr": 2, "eps": 1}, "added": None}
    with pytest.raises(
        JobError, match=r"in params\.added, params\.optimizer\.lr, params\.removed\. "
    ) as error:
        start_run(output_directory, params=params)
    assert (output_directory / "interrupted").exists()
    (override,) = (word for word in shlex.split(str(error.value)) if word.startswith("resume="))
    assert (
        start_run(output_directory, 3, params=params, resume=load_job(override).resume).path.name == "000002"
    )
    assert list_checkpoint_numbers(output_directory) == [1, 2, 4, 5]
    assert start_run(output_directory, params=params).path.name == "000005"


@pytest.mark.parametrize(
    ("path", "expected_name"),
    [
        ("007/checkpoints/000001", "000001"),
        ("./007/checkpoints/000001/", "000001"),
        ("~/007/checkpoints/000001/manifest.json", "000001"),
        ("007/checkpoints/", "000002"),
        ("007", "000002"),
        ("latest #1: a", "000001"),
    ],
)
def test_a_path_resumes_as_typed_into_another_output(tmp_path, monkeypatch, path, expected_name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    source = start_run(tmp_path / "007", 2)
    (tmp_path / "latest #1: a").symlink_to("007/checkpoints/000001")
    origin = start_run(tmp_path / "other", 3, seed=5, resume=load_job(f"resume={path}").resume)
    assert origin.path.name == expected_name and origin.restart == 1 and origin.run != source.run
    assert list_checkpoint_numbers(tmp_path / "007") == [1, 2]


def test_the_resume_key_takes_booleans_and_paths(tmp_path):
    for text, expected in {
        "Yes": True,
        "1": True,
        "'true'": True,
        "off": False,
        "0": False,
        "~": False,
    }.items():
        assert load_job(f"resume={text}").resume is expected
    (tmp_path / "1.10").mkdir()
    (tmp_path / "job.yaml").write_text(f"tables: {json.dumps({'replay': NUMBERS})}\nresume: 1.10")
    assert config.load_whole(tmp_path / "job.yaml")[0].resume == str(tmp_path / "1.10")
    assert load_job(resume=Path("/runs")).resume == "/runs"
    for value in ("", [1], "a\0b", "ture", "a" * 5000, tmp_path):
        with pytest.raises(JobError, match=r"^resume: "):
            start_run(tmp_path, resume=value)


def test_a_path_applies_until_the_requeued_job_has_saved(tmp_path, monkeypatch):
    start_run(tmp_path, 1)

    def start_slurm_job(job_id, restart_count, checkpoint_count):
        monkeypatch.setenv("SLURM_JOB_ID", str(job_id))
        monkeypatch.setenv("SLURM_RESTART_COUNT", str(restart_count))
        origin = start_run(
            tmp_path, checkpoint_count, params={"lr": 2}, resume=tmp_path / "checkpoints/000001"
        )
        return int(origin.path.name)

    assert start_slurm_job(job_id=7, restart_count=0, checkpoint_count=1) == 1
    assert start_slurm_job(job_id=7, restart_count=1, checkpoint_count=2) == 2
    assert start_slurm_job(job_id=8, restart_count=1, checkpoint_count=1) == 1
    assert start_slurm_job(job_id=7, restart_count=2, checkpoint_count=0) == 4
    assert list_checkpoint_numbers(tmp_path) == [1, 3, 4, 5]
    assert start_run(tmp_path, params={"lr": 3}, resume=tmp_path / "checkpoints/000001").path.name == "000004"


def test_version_1_matches_by_digest_and_then_by_seed(tmp_path):
    assert compute_version_1_digest(load_job(params=VERSION_1_PARAMS)) == VERSION_1_DIGEST
    write_version_1_checkpoint(tmp_path, 1, run="first", settings=VERSION_1_DIGEST)
    write_version_1_checkpoint(tmp_path, 2, run="second", settings=1)
    assert start_run(tmp_path, params=VERSION_1_PARAMS).run == "first"
    assert start_run(tmp_path, params={"lr": 5}).run == "second"
    assert start_run(tmp_path, seed=1, params=VERSION_1_PARAMS).path is None


def test_an_unreadable_checkpoint_that_may_be_the_jobs_is_not_skipped(tmp_path):
    for seed in (0, 0, 1):
        start_run(tmp_path, 1, seed=seed)
    (tmp_path / "checkpoints/000002/manifest.json").write_text("{")
    assert start_run(tmp_path, seed=1).path.name == "000003"
    with pytest.raises(JobError, match=r"cannot resume from .*000002"):
        start_run(tmp_path, seed=0)


@dataclasses.dataclass
class Schedule:
    rate: object


class Plain:
    def __init__(self, rate):
        self.rate = rate
        self.cycle = self

    def get_rate(self):
        return self.rate


def make_closure(rate):
    return lambda: rate


def build_graph(rate):
    """Return one of 30 objects that all refer to each other."""
    nodes = [Plain(rate * (index == 29)) for index in range(30)]
    for node in nodes:
        node.neighbors = list(nodes)
    return nodes[0]


def build_object_params(rate):
    array = np.zeros(5000)
    array[2500] = rate  # which its repr omits
    return {
        "closure": make_closure(rate),
        "lambda": (lambda: 1) if rate == 1 else (lambda: 2),
        "partial": partial(make_closure, rate=rate),
        "builtin": min if rate == 1 else max,
        "class": torch.nn.ReLU if rate == 1 else torch.nn.Tanh,
        "dataclass": Schedule(rate),
        "object": Plain(rate),
        "method": Plain(rate).get_rate,
        "set": {"a", "b", "c", str(rate)},
        "array": array,
        "tensor": torch.tensor(rate, dtype=torch.bfloat16),
        "strided": torch.arange(8)[rate::2][:1],
        "conjugate": torch.tensor([rate * 1j]).conj(),
        "meta": torch.nn.Linear(rate, 1, device="meta"),
        "lazy": torch.nn.LazyLinear(rate),
        "graph": build_graph(rate),
        "large": 10**5000 + rate,
        "dtype": torch.float32 if rate == 1 else torch.float16,
        "scalar": np.float32(rate),
        "keys": {rate: float("nan")},
    }


def test_objects_have_digests_that_are_stable_between_processes_and_tell_values_apart():
    digests = compute_param_digests(build_object_params(1))
    assert not digests.items() & compute_param_digests(build_object_params(2)).items()
    script = f"from {__name__} import *; print(json.dumps(compute_param_digests(build_object_params(1))))"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=200))
        == digests
    )


def test_sbatch_rejects_before_the_queue_and_keeps_the_path_at_a_requeue(tmp_path, capsys):
    start_run(tmp_path, 1)
    command = ["sbatch", "dqn_cartpole", "--site=generic", f"output={tmp_path}"]
    for override, expected in [("resume=true", "differs in params."), ("resume=absent", "no checkpoint at")]:
        assert cli.main([*command, override]) == 2 and expected in capsys.readouterr().err
    assert cli.main([*command, "resume=absent", "--option=dependency=afterok:1"]) == 0
    assert "resume=true" not in capsys.readouterr().out


def save_next_step(plane):
    save(plane, "restored", plane.restored)
    plane.checkpoint((plane.restored or 0) + 1)


def test_a_requeued_launch_continues_its_own_checkpoint(tmp_path, device):
    path = write_job(tmp_path, device, learner=save_next_step)
    Launch([*LAUNCH, path, "output=source"], tmp_path).succeed()
    for restart_count in (0, 1):
        environment = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restart_count)}
        job = Launch([*LAUNCH, path, "resume=source", "params.lr=2"], tmp_path, environment).succeed()
        assert job.wait_for("restored.learner0") == [restart_count + 1]
