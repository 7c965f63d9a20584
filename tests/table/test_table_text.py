"""Fields of `str` and `bytes`."""

import numpy as np
import pytest
import torch
from table.helpers import SAMPLERS

from conduit_hpc import Epochs, Fifo, Sequences, Table, Transitions

STRINGS = ["go to the red door", "", "\0", "a\0b\0\0", " é中\U0001f600\ufeff\uffff\r\n", "x" * 4096]
BYTE_STRINGS = [b"plain", b"", b"\0", b"\0a\0\0", bytes(range(256)), b"\xff" * 4096]
TEXT_FIELDS = {"index": {"dtype": "int64"}, "prompt": {"dtype": "str"}, "image": {"dtype": "bytes"}}


def make_rows():
    return {"index": np.arange(len(STRINGS)), "prompt": list(STRINGS), "image": list(BYTE_STRINGS)}


def assert_text_matches_index(batch):
    indices = batch["index"].tolist()
    assert batch["prompt"] == [STRINGS[index] for index in indices]
    assert batch["image"] == [BYTE_STRINGS[index] for index in indices]
    assert {*map(type, batch["prompt"])} == {str} and {*map(type, batch["image"])} == {bytes}
    assert not batch.lengths


@pytest.mark.parametrize("fields", [None, TEXT_FIELDS], ids=["inferred", "declared"])
@pytest.mark.parametrize("sampler", [*SAMPLERS.values(), Epochs(1)], ids=repr)
def test_text_round_trips_through_every_sampler_and_a_file(make_table, device, sampler, fields):
    table = make_table(12, sampler=sampler, fields=fields)
    for index, (prompt, image) in enumerate(zip(STRINGS, BYTE_STRINGS, strict=True)):
        table.add({"index": index, "prompt": prompt, "image": image})
    table.extend(make_rows())
    restored = Table.from_bytes(table.to_bytes(), device=device)
    assert "prompt: str[4096], image: bytes[4096]" in repr(restored)
    for source in (table, restored):
        assert_text_matches_index(source.sample(12))


def test_text_survives_eviction(make_table):
    table = make_table(7)
    for _ in range(40):
        table.extend(make_rows())
        assert_text_matches_index(table.sample(16))


@pytest.mark.parametrize(
    "container",
    [
        tuple,
        np.array,
        lambda values: np.array(values, object),
        lambda values: list(np.array(values)),
        lambda values: [np.array(value) for value in values],
    ],
)
@pytest.mark.parametrize("values", [["é", "", "a\0b"], [b"\xff", b"", b"a\0b"]], ids=["str", "bytes"])
def test_text_is_inferred_from_every_container(make_table, container, values):
    batched, single = make_table(3, sampler=Fifo()), make_table(3, sampler=Fifo())
    batched.extend({"text": container(values)})
    for value in container(values):
        single.add({"text": value})
    assert batched.sample(3)["text"] == single.sample(3)["text"] == values


def test_variable_width_numpy_strings_keep_trailing_nuls(make_table):
    table = make_table(6, sampler=Fifo())
    table.extend({"text": np.array(STRINGS, np.dtypes.StringDType())})
    assert table.sample(6)["text"] == STRINGS


@pytest.mark.parametrize(
    ("dtype", "value"), [(str, "ab"), (bytes, b"ab"), (np.str_, "ab"), (np.dtype("S"), bytearray(b"ab"))]
)
def test_text_is_declared_by_type(make_table, dtype, value):
    table = make_table(1, fields={"text": {"dtype": dtype, "shape": 2}})
    table.add({"text": value})
    assert table.sample(1)["text"] == [value]


@pytest.mark.parametrize("shape", [[0], [2, 8]])
def test_a_text_shape_is_one_positive_limit(make_table, shape):
    with pytest.raises(ValueError, match="'text' holds text, so its shape is one positive limit"):
        make_table(1, fields={"text": {"dtype": "str", "shape": shape}})


@pytest.mark.parametrize(
    ("dtype", "value", "error", "message"),
    [
        ("str", "ééa", ValueError, "at most 4 bytes, not 5"),
        ("bytes", b"abcd\0", ValueError, "at most 4 bytes, not 5"),
        ("str", "a\ud800", ValueError, "lone surrogate .* at index 1"),
        ("bytes", "ab", TypeError, "one bytes in each row, not str"),
        ("str", b"ab", TypeError, "one str in each row, not bytes"),
        ("str", None, TypeError, "not NoneType"),
        ("str", 7, TypeError, "not int"),
        ("str", ["a", "b"], TypeError, "not list"),
        ("str", np.array([255, 255], np.uint8), TypeError, "one str in each row"),
        ("str", torch.tensor([255, 255], dtype=torch.uint8), TypeError, "not Tensor"),
    ],
)
def test_invalid_text_is_rejected_and_changes_nothing(make_table, dtype, value, error, message):
    valid = "ok" if dtype == "str" else b"ok"
    table = make_table(2, fields={"text": {"dtype": dtype, "shape": [4]}})
    table.add({"text": valid})
    with pytest.raises(error, match=f"field 'text' .*{message}"):
        table.add({"text": value})
    with pytest.raises(error, match=f"field 'text' .*{message}"):
        table.extend({"text": [valid, value]})
    assert len(table) == 1 and table.sample(4)["text"] == [valid] * 4


def test_extend_does_not_split_a_string_into_rows(make_table):
    with pytest.raises(TypeError, match="one str for each row, not str"):
        make_table(4).extend({"text": "abc"})


def test_inferred_text_over_the_default_limit_names_the_declaration(make_table):
    with pytest.raises(ValueError, match=r"at most 4,096 bytes, not 4,097.*shape: \[4097\]"):
        make_table(4).add({"text": "x" * 4097})


def test_only_numeric_ragged_fields_have_lengths(make_table):
    fields = {"text": {"dtype": "str"}, "tokens": {"dtype": "int32", "shape": [4], "ragged": True}}
    table = make_table(2, fields=fields, sampler=Fifo())
    table.extend({"text": ["", ""], "tokens": [[1], [2, 3]]})
    batch = table.sample(2)
    assert batch["text"] == ["", ""] and batch["tokens"].tolist() == [[1, 0], [2, 3]]
    assert {name: lengths.tolist() for name, lengths in batch.lengths.items()} == {"tokens": [1, 2]}


def test_a_transform_receives_and_returns_lists(make_table):
    def transform(batch):
        return {"upper": [text.upper() for text in batch["text"]]}

    table = make_table(2, sampler=Fifo(), transform=transform)
    table.extend({"text": ["a", "é"]})
    assert table.sample(2) == {"upper": ["A", "É"]}


def make_observation(environment, step):
    return {"mission": f"é{environment}.{step}", "position": np.float32(step)}


def stack_observations(step):
    observations = [make_observation(environment, step) for environment in range(2)]
    return {key: tuple(one[key] for one in observations) for key in ("mission", "position")}


def write_episodes(table, method):
    """Writes a truncated episode of three steps for each of two environments. The action is the index."""
    if method in ("add", "extend"):
        for environment in range(2):
            writer, final_obs = table.writer(), make_observation(environment, 3)
            for step in range(3):
                observation = make_observation(environment, step)
                row = {"obs": observation, "action": environment, "reward": 1.0, "note": b"\0" * (step + 1)}
                if method == "extend":
                    row = {key: [value] for key, value in row.items()}
                    row["obs"] = {key: [value] for key, value in observation.items()}
                getattr(writer, method)(row, truncated=step == 2, final_obs=final_obs if step == 2 else None)
        return
    writer = table.writer(2)
    per_environment = np.array([make_observation(environment, 3) for environment in range(2)], object)
    final_obs = stack_observations(3) if method == "batched" else per_environment
    for step in range(3):
        notes = [b"\0" * (step + 1)] * 2
        row = {"obs": stack_observations(step), "action": [0, 1], "reward": [1.0, 1.0], "note": notes}
        writer.add(row, truncated=step == 2, final_obs=final_obs if step == 2 else None)


WRITE_METHODS = ["add", "extend", "batched", "per_environment"]


@pytest.mark.parametrize("method", WRITE_METHODS)
@pytest.mark.parametrize("frame_stack", [1, 2])
def test_transitions_deliver_text_observations(make_table, device, method, frame_stack):
    table = make_table(16, view=Transitions(n_step=2, frame_stack=frame_stack))
    write_episodes(table, method)
    for source in (table, Table.from_bytes(table.to_bytes(), device=device)):
        batch = source.sample(32)
        for row, environment in enumerate(batch["action"].tolist()):
            step = len(batch["note"][row]) - 1
            for key, newest in [("obs", step), ("next_obs", min(step + 2, 3))]:
                stack = [f"é{environment}.{max(index, 0)}" for index in (newest - 1, newest)]
                assert batch[key]["mission"][row] == (stack if frame_stack == 2 else stack[-1])


@pytest.mark.parametrize("method", WRITE_METHODS)
def test_sequences_pad_with_empty_text(make_table, method):
    table = make_table(16, view=Sequences(4))
    write_episodes(table, method)
    assert_sequences_have_text(table.sample(32))


def assert_sequences_have_text(batch):
    """Checks sequences of four steps from `write_episodes`."""
    for row, environment in enumerate(batch["action"][:, 0].tolist()):
        steps = range(first := int(batch["obs"]["position"][row, 0]), first + 5)
        missions = [f"é{environment}.{step}" if step <= 3 else "" for step in steps]
        assert batch["obs"]["mission"][row] == missions
        assert batch["note"][row] == [b"\0" * (step + 1) if step < 3 else b"" for step in steps[:-1]]


def test_an_omitted_final_observation_is_empty_text(make_table):
    table = make_table(4, view=Transitions())
    table.writer().add({"obs": "start", "reward": 1.0}, terminated=True)
    batch = table.sample(1)
    assert (batch["obs"], batch["next_obs"]) == (["start"], [""])
