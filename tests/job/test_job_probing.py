"""`conduit probe`, and jobs that are placed by what it finds."""

import json
import sys

import pytest
import torch
from job_harness import LAUNCH, NUMBERS, TWO_NODES, need_mpich, on, save

from conduit_hpc import config

PROBE = [sys.executable, "-m", "conduit_hpc.cli", "probe"]
BREAK_RMA = """
import ctypes, sys, time
if "conduit_hpc.probing" in sys.orig_argv:
    from conduit_hpc.transport.window import Window
    Window.get = lambda *_: {fault}
"""


def count_rows(plane):
    replay = plane.table("replay")
    replay.extend({"number": torch.arange(64)})
    replay.flush()
    save(plane, "seen", len({number for _ in range(300) for number in replay.sample()["number"].tolist()}))


def rows_held(job):
    assert job.succeed().wait_for("seen.learner0") == [64]
    return [owner["rows"] for owner in json.loads((job.output / "traffic.json").read_text())["replay"]]


def test_a_probed_map_places_a_job_and_one_of_other_hardware_is_refused(launch, job_file, tmp_path, device):
    path = tmp_path / "my map.yaml"
    launch([*PROBE, path]).succeed()
    (kind,) = config.load_fabric(str(path)).node_types
    assert set(kind.paths("host", "host")) == {"gather", "rma", "two_sided"} and bool(kind.gpus) == (
        device == "cuda"
    )
    job = job_file(learner=count_rows, owners=2, fabric=path.name, placement={"rows": "auto", "path": "auto"})
    assert rows_held(launch([*LAUNCH, job])) == [64, 0]
    assert "other hardware" in launch([*LAUNCH, job, "fabric=frontier"]).refusal()


@pytest.mark.host
@pytest.mark.parametrize(
    "fault", ["ctypes.string_at(1)", "time.sleep(999)", "None"], ids=["crash", "hang", "wrong bytes"]
)
def test_a_path_that_fails_its_self_test_is_only_marked_unusable(launch, tmp_path, fault):
    (tmp_path / "sitecustomize.py").write_text(BREAK_RMA.format(fault=fault))
    path = tmp_path / "map.yaml"
    job = launch([*PROBE, path, "--timeout=6"], env={"PYTHONPATH": str(tmp_path)})
    assert job.wait() == 0, job.text
    (kind,) = config.load_fabric(str(path)).node_types
    (link,) = (link for link in kind.links if link.between == ("host", "host"))
    assert set(link.paths) == {"gather", "two_sided"} and set(link.unusable) == {"rma"}


@pytest.mark.host
def test_without_a_map_a_job_probes_and_spills_to_another_node_only_what_does_not_fit(launch, job_file):
    need_mpich()
    placement = {"rows": "auto", "path": "auto", "host_memory": 16 * 50}
    path = job_file(learner=count_rows, owners=2, placement=placement, tables={"replay": NUMBERS})
    near, far = rows_held(launch([*on(3), *LAUNCH, path], env=TWO_NODES))
    assert 45 <= near <= 50 and near + far == 64
