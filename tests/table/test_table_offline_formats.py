"""`load`, on the variants of each format that its tools write, and on formats that it does not read."""

import io
import json
import pickle
import zipfile

import h5py
import numpy as np
import pytest
from PIL import Image
from table import offline

from conduit_hpc import Fifo, Transitions
from conduit_hpc.table.saving import loading, trajectory

NUMBER = {"dtype": "int64"}
TEXT = {"dtype": "str"}


@pytest.fixture(autouse=True, params=[100, 1 << 20], ids=["small chunks", "one chunk"])
def chunk_bytes(request, monkeypatch):
    monkeypatch.setattr(loading, "CHUNK_BYTES", request.param)
    monkeypatch.setattr(trajectory, "SCAN_BYTES", request.param)


@pytest.fixture
def load_rows(make_table):
    def load(path, fields=None):
        table = make_table(100, sampler=Fifo(), fields=fields, load=path)
        return table.sample(len(table))

    return load


@pytest.fixture
def load_transitions(make_table, load_rows):
    """(obs, next_obs, terminated) of each row, after checking that a view has the same."""

    def list_transitions(batch, member):
        columns = [batch[name][member] if member else batch[name] for name in ("obs", "next_obs")]
        columns.append(batch["terminated"] if "terminated" in batch else batch["discount"] == 0)
        return list(zip(*map(convert_to_list, columns), strict=True))

    def load(path, member=None):
        transitions = list_transitions(load_rows(path), member)
        batch = make_table(100, view=Transitions(), load=path).sample(2000)
        assert set(list_transitions(batch, member)) == set(transitions)
        return transitions

    return load


def convert_to_list(column):
    return column if isinstance(column, list) else column.tolist()


def encode_jpeg(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG")
    return np.frombuffer(buffer.getvalue(), np.uint8)


def build_episode(observations, step_count=2, **members):
    steps = np.arange(step_count)
    episode = {"observations": observations, "actions": steps, "rewards": steps / 2}
    return episode | {"terminations": steps == steps[-1], "truncations": steps < 0} | members


@pytest.mark.parametrize("shape", [(32, 40), (32, 40, 3)], ids=["gray", "color"])
@pytest.mark.parametrize("has_metadata", [False, True])
def test_jpegs_of_equal_and_unequal_sizes_are_decoded(make_table, load_rows, tmp_path, shape, has_metadata):
    random = np.random.default_rng(0)
    equal = [encode_jpeg(np.full(shape, 80, np.uint8))] * 3
    unequal = [encode_jpeg(random.integers(high, size=shape, dtype=np.uint8)) for high in (2, 50, 255)]
    path = offline.write_file(
        tmp_path / "main_data.hdf5",
        episode_0=build_episode({"_index_0": np.stack(equal)}),
        episode_1=build_episode({}),
    )
    with h5py.File(path, "r+") as file:
        file.create_dataset("episode_1/observations/_index_0", data=unequal, dtype=h5py.vlen_dtype(np.uint8))
    if has_metadata:
        space = {"type": "Tuple", "subspaces": [{"type": "Box", "shape": shape}]}
        (tmp_path / "metadata.json").write_text(json.dumps({"observation_space": json.dumps(space)}))
    images = np.array([Image.open(io.BytesIO(jpeg)) for jpeg in equal + unequal])
    rows = load_rows(tmp_path)
    assert rows["obs"]["0"].tolist() == images[[0, 1, 3, 4]].tolist()
    assert rows["next_obs"]["0"].tolist() == images[[1, 2, 4, 5]].tolist()
    next_obs = make_table(4, view=Transitions(), load=tmp_path).sample(100)["next_obs"]["0"]
    assert next_obs.unique(dim=0).tolist() == rows["next_obs"]["0"].unique(dim=0).tolist()


def test_a_vector_of_bytes_is_not_decoded_whatever_it_holds(load_rows, tmp_path):
    vectors = np.stack([encode_jpeg(np.zeros((32, 32), np.uint8))] * 3)
    offline.write_file(tmp_path / "main_data.hdf5", episode_0=build_episode({"memory": vectors}))
    space = {"type": "Dict", "subspaces": {"memory": {"type": "Box", "shape": vectors.shape[1:]}}}
    (tmp_path / "metadata.json").write_text(json.dumps({"observation_space": json.dumps(space)}))
    assert load_rows(tmp_path)["obs"]["memory"].tolist() == vectors[:2].tolist()


def test_text_and_dtypes_are_widened_to_hold_every_episode(load_transitions, load_rows, tmp_path):
    long_text = "é" * 3000
    path = offline.write_file(
        tmp_path / "data",
        episode_0=build_episode({"mission": ["a", "", "ü"], "x": [1, 2, 3]}, actions=["go", "stop"]),
        episode_1=build_episode({"mission": ["b", long_text, "c"], "x": [0.5, 1, 2]}, actions=["on", "off"]),
    )
    expected = [("a", "", False), ("", "ü", True), ("b", long_text, False), (long_text, "c", True)]
    assert load_transitions(path, "mission") == expected
    rows = load_rows(path)
    assert rows["obs"]["x"].tolist() == [1, 2, 0.5, 1] and rows["action"] == ["go", "stop", "on", "off"]
    assert load_rows(path, {"action": {"dtype": "bytes"}})["action"] == [b"go", b"stop", b"on", b"off"]


def test_episodes_of_different_shapes_are_named(load_rows, tmp_path):
    episodes = {f"episode_{width}": build_episode(np.zeros((3, width))) for width in (1, 2)}
    path = offline.write_file(tmp_path / "data", **episodes)
    with pytest.raises(ValueError, match=r"/episode_2/observations holds .* declare `fields`"):
        load_rows(path)
    assert load_rows(path, {"action": NUMBER})["action"].tolist() == [0, 1, 0, 1]


def test_declared_info_is_that_of_the_step(load_rows, tmp_path):
    infos = {"with_reset": [9, 1, 2], "nested": {"name": ["a", "b"]}, "constant": 7, "short": [1]}
    path = offline.write_file(tmp_path / "data", episode_0=build_episode([0, 1, 2], infos=infos))
    assert "info" not in load_rows(path)
    info = load_rows(path, {"info": {"with_reset": NUMBER, "nested": {"name": TEXT}}})["info"]
    assert info["with_reset"].tolist() == [1, 2] and info["nested"]["name"] == ["a", "b"]
    for key, message in (
        ("constant", "single value"),
        ("short", "only 1 rows"),
        ("absent", "has info.constant"),
    ):
        with pytest.raises(ValueError, match=message):
            load_rows(path, {"info": {key: NUMBER}})


def list_transitions_without_finals():
    transitions = []
    for numbers, ending in offline.episodes():
        transitions += [(number, number + 1, False) for number in numbers[:-1]]
        if ending == "terminated":
            transitions.append((numbers[-1], 0, True))
    return transitions


def test_d3rlpy_1_ends_episodes_at_episode_terminals(load_transitions, tmp_path):
    offline.d4rl(path := tmp_path / "data", successors=False)
    with h5py.File(path, "r+") as file:
        file["episode_terminals"] = file["timeouts"][:] + file["terminals"][:, 0]
        del file["timeouts"]
    assert load_transitions(path, "number") == list_transitions_without_finals()


def test_d3rlpy_2_has_datasets_for_each_episode(load_transitions, load_rows, tmp_path):
    offline.d3rlpy_2(path := tmp_path / "data")
    assert load_transitions(path, "0") == list_transitions_without_finals()
    rows = load_rows(path)
    assert rows["reward"].tolist() == rows["action"][:, 0].tolist() == rows["obs"]["0"].tolist()


@pytest.mark.parametrize("timeouts", [{}, {"timeouts": [0] * 4}], ids=["no timeouts", "unset timeouts"])
def test_a_view_has_the_files_next_observations_across_unmarked_gaps(load_transitions, tmp_path, timeouts):
    obs = 1e7 + np.array([0, 1, 3, 4])
    columns = {"observations": obs.astype(np.float32), "next_observations": obs + 1, "terminals": [0] * 4}
    path = offline.write_file(tmp_path / "data", actions=obs, rewards=obs, **columns, **timeouts)
    assert [next_obs - obs for obs, next_obs, _ in load_transitions(path)] == [1] * 4


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({}, [(1, 2, False), (2, 3, False)]),
        ({"dones": [0, 1, 1]}, [(1, 2, False), (2, 3, True), (3, 0, True)]),
        ({"dones": [1, 0, 0], "next_obs": {"x": [2, 3, 4]}}, [(1, 2, True), (2, 3, False), (3, 4, False)]),
        ({"next_obs": {"y": [2, 3, 4]}}, [(1, 2, False), (2, 3, False)]),
        ({"obs": {"x": [1, 2, 3, 4]}}, [(1, 2, False), (2, 3, False), (3, 4, False)]),
    ],
)
def test_a_robomimic_demo_continues_after_dones(load_transitions, tmp_path, members, expected):
    demo = {"obs": {"x": [1, 2, 3]}, "actions": [0] * 3, "rewards": [0] * 3} | members
    assert load_transitions(offline.write_file(tmp_path / "data", data={"demo_1": demo}), "x") == expected


def test_raw_robosuite_demos_have_no_rewards(make_table, load_rows, tmp_path):
    demos = {f"demo_{first}": {"states": first + np.arange(3), "actions": [0] * 3} for first in (10, 2)}
    path = offline.write_file(tmp_path / "data", data=demos)
    rows = load_rows(path)
    assert "reward" not in rows and rows["next_obs"].tolist() == [3, 4, 11, 12]
    assert load_rows(path, {"obs": NUMBER, "action": NUMBER})["obs"].tolist() == [2, 3, 4, 10, 11, 12]
    with pytest.raises(ValueError, match="field 'reward' is missing: /data/demo_2 has obs, action"):
        load_rows(path, {"reward": NUMBER})


def test_what_is_not_declared_is_not_needed(load_rows, tmp_path):
    path = offline.write_file(
        tmp_path / "data", observations={"x": [1, 2], "y": [1]}, actions=[3, 4], rewards=[0]
    )
    with h5py.File(path, "r+") as file:
        file["observations/image"] = h5py.ExternalLink("absent.hdf5", "/image")
    assert load_rows(path, {"obs": {"x": NUMBER}, "action": NUMBER})["obs"]["x"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="no `terminals`"):
        load_rows(path, {"action": NUMBER, "next_obs": {"x": NUMBER}})


def build_zip(member_name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member_name, "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("file_name", "content", "loaded_path", "message"),
    [
        ("data/metadata.json", b'{"data_format": "arrow"}', ".", "Minari Arrow"),
        ("data/metadata.json", b'{"data_format": "parquet"}', "data", "Minari Parquet"),
        ("meta/info.json", b"{}", ".", "LeRobot"),
        ("1.0.0/dataset_info.json", b"{}", ".", "RLDS"),
        ("train.tfrecord-00000-of-00001", b"", "train.tfrecord-00000-of-00001", "TFRecord"),
        ("replay.zarr/.zgroup", b"{}", "replay.zarr", "Zarr"),
        ("file", build_zip(".zgroup"), "file", "Zarr"),
        ("file", build_zip("observations.npy"), "file", "npz"),
        ("file", build_zip("observations.npy"), ".", "npz"),
        ("file", build_zip("archive/data.pkl"), "file", "PyTorch"),
        ("file", pickle.dumps([]), "file", "pickle"),
        ("file", b"PAR1", "file", "Parquet"),
        ("file.hdf5", b"version https://git-lfs.github.com/spec/v1", "file.hdf5", "git lfs pull"),
        ("file", b"other", "file", "format is unknown"),
        ("pen-v2/data/main_data.hdf5", b"", ".", "name one of them, such as '.*pen-v2'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_format_is_named(make_table, tmp_path, file_name, content, loaded_path, message):
    (tmp_path / file_name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(ValueError, match=f"cannot load '[^']*': .*{message}"):
        make_table(9, load=tmp_path / loaded_path)
