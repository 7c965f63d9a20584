"""The adapter and TorchRL's own buffer get the same calls, and must give the same results."""

import io
import itertools
import pickle
import threading
from functools import partial
from operator import setitem
from pathlib import Path

import numpy as np
import pytest
import torch
from interrupts import count_events, interrupt_at
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorClass, TensorDict, is_tensor_collection
from tensordict.nn import TensorDictModule
from torchrl import data as torchrl_data
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import RenameTransform, RewardScaling

import conduit_hpc as conduit
from conduit_hpc.integrations.torchrl import ReplayBuffer

CAPACITY = 12


class Goal(TensorClass):
    position: torch.Tensor


def create_rows(first, *shape):
    number = first + torch.arange(torch.Size(shape).numel()).view(shape)
    following = {"reward": number[..., None] / 2, "done": number[..., None] % 3 == 2}
    return TensorDict(
        {"number": number, "image": number[..., None] * torch.ones(40), "next": following}, shape
    )


def create_structured_rows(first, row_count):
    rows = create_rows(first, row_count, 2).refine_names(None, "time")
    number = rows["number"]
    rows["agents"] = TensorDict({"obs": number[..., None].expand(-1, 2, 3)}, [row_count, 2, 3])
    rows["agents"].names = [None, "time", "agent"]
    rows["goal"] = Goal(position=number + 1, batch_size=number.shape)
    rows["empty"] = TensorDict({}, number.shape)
    members = [TensorDict({"obs": number[..., None].expand(-1, 2, size)}, number.shape) for size in (1, 2)]
    rows["team"] = LazyStackedTensorDict(*members, stack_dim=2)
    return rows


def describe(data):
    """The structure and values as plain containers."""
    if isinstance(data, LazyStackedTensorDict) and not isinstance(data, NonTensorStack):
        return data.stack_dim, [describe(member) for member in data.tensordicts]
    if isinstance(data, Goal):
        return Goal, describe(data.to_tensordict())
    if isinstance(data, TensorDict):
        return data.batch_size, data.names, {key: describe(data.get(key)) for key in data.keys()}  # noqa: SIM118
    if isinstance(data, torch.Tensor):
        return data.dtype, data.shape, data.tolist()
    if isinstance(data, dict):
        return {key: describe(value) for key, value in data.items()}
    return data.tolist() if is_tensor_collection(data) else data


class Pair:
    """`options` are factories, because a sampler or a writer belongs to one buffer."""

    def __init__(self, device="cpu", ndim=1, **options):
        adapter_options, stock_options = ({name: create() for name, create in options.items()} for _ in "12")
        self.adapter = ReplayBuffer(CAPACITY, device=device, ndim=ndim, **adapter_options)
        self.stock = TensorDictReplayBuffer(storage=LazyTensorStorage(CAPACITY, ndim=ndim), **stock_options)

    def compare(self, call):
        results = []
        for buffer in (self.adapter, self.stock):
            torch.manual_seed(0)
            np.random.seed(0)  # which PrioritizedSampler uses
            result = call(buffer)
            results.append((None if result is buffer else describe(result), len(buffer), buffer.write_count))
        assert results[0] == results[1]

    def compare_reads(self):
        for index in (
            0,
            -1,
            slice(None),
            slice(None, None, 2),
            [1, 0, 1],
            torch.tensor([[0], [1]]),
            "number",
        ):
            self.compare(lambda buffer, index=index: buffer[index])
        self.compare(lambda buffer: buffer["next", "reward"])
        self.compare(lambda buffer: buffer.sample(6))
        self.compare(lambda buffer: buffer.sample(6, return_info=True)[1])


@pytest.mark.parametrize("create", [create_rows, create_structured_rows])
def test_writes_reads_and_seeded_samples_match(create, device):
    pair = Pair(device)
    for _ in range(2):
        for first, row_count in ((0, 5), (100, 9), (200, CAPACITY)):
            pair.compare(lambda buffer, size=(first, row_count): buffer.extend(create(*size)))
            pair.compare(lambda buffer: buffer.add(create(300, 1)[0]))
            pair.compare_reads()
        pair.compare(lambda buffer: buffer.stats())
        pair.compare(lambda buffer: buffer.empty())


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": torchrl_data.SamplerWithoutReplacement},
        {
            "sampler": partial(torchrl_data.PrioritizedSampler, CAPACITY, 1.0, 1.0),
            "priority_key": lambda: "number",
        },
        {"sampler": partial(torchrl_data.SliceSampler, slice_len=2)},
        {"writer": partial(torchrl_data.TensorDictMaxValueWriter, rank_key="number")},
        {"writer": partial(torchrl_data.TensorDictRoundRobinWriter, track_generations=True)},
        {"generator": lambda: torch.Generator().manual_seed(3)},
        {"transform": partial(RewardScaling, 1, 2, in_keys=[("next", "reward")])},
        {"transform": partial(RenameTransform, ["image"], ["pixels"], ["image"], ["image"])},
    ],
)
def test_torchrl_components_give_the_same_results(options):
    pair = Pair(**options)
    for first in (0, 10, 20):
        pair.compare(lambda buffer, first=first: buffer.extend(create_rows(first, 7)))
        pair.compare(lambda buffer, first=first: buffer.add(create_rows(first + 8, 1)[0]))
        pair.compare(lambda buffer: buffer.sample(4))
        pair.compare(lambda buffer: buffer[1:].exclude("index"))


def test_a_write_leaves_its_argument_unchanged(device):
    buffer, rows = ReplayBuffer(CAPACITY, device=device), create_rows(0, 3)
    buffer.extend(rows)
    buffer.add(row := rows[0])
    assert (describe(rows), describe(row)) == (describe(create_rows(0, 3)), describe(create_rows(0, 3)[0]))


def test_two_storage_axes_match(device):
    pair = Pair(device, ndim=2)
    for first in (0, 10, 20):
        pair.compare(lambda buffer, first=first: buffer.extend(create_rows(first, 5, 2)))
        pair.compare(lambda buffer: buffer.sample(4))
        pair.compare(lambda buffer: buffer[:])


MODIFICATIONS = {
    "row": lambda buffer: setitem(buffer, 2, create_rows(50, 1)[0]),
    "rows": lambda buffer: setitem(buffer, torch.tensor([3, 0]), create_rows(50, 2)),
    "some_keys": lambda buffer: setitem(buffer, slice(1, 3), create_rows(50, 2).select("number")),
    "set_": lambda buffer: buffer.set_(("next", "reward"), torch.ones(len(buffer), 1)),
    "set_at_": lambda buffer: buffer.set_at_("number", torch.tensor(-1), 1),
    "update_": lambda buffer: buffer.update_({"number": torch.zeros(len(buffer), dtype=torch.long)}),
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_assignments_take_effect(modification, device):
    pair = Pair(device)
    for first in (0, 10):
        pair.compare(lambda buffer, first=first: buffer.extend(create_rows(first, 7)))
        pair.compare_reads()
        pair.compare(MODIFICATIONS[modification])
        pair.compare_reads()


@pytest.mark.parametrize("sampler", [conduit.Uniform(), conduit.Prioritized()])
def test_keys_may_come_and_go_and_hold_any_object(sampler, device):
    buffer = ReplayBuffer(6, sampler=sampler, device=device)
    buffer.extend(create_rows(0, 2).set("task", "reach"))
    buffer.extend(create_rows(2, 2).exclude("image").set(("policy", "loc"), torch.ones(2)))
    buffer.extend(create_rows(4, 3).set("task", NonTensorStack("x" * 5000, "push", "lift")))
    buffer.add(create_rows(7, 1)[0].set_non_tensor("task", {"id": 7}))
    tasks = {2: None, 3: None, 4: "x" * 5000, 5: "push", 6: "lift", 7: {"id": 7}}
    for restored in (buffer, pickle.loads(pickle.dumps(buffer))):
        for row in restored.sample(30):
            number = int(row["number"])
            assert row["task"] == tasks[number]
            assert (row["image"][0], row["policy", "loc"]) == ((0, 1) if number < 4 else (number, 0))


def test_rejected_writes_change_nothing(device):
    buffer = ReplayBuffer(CAPACITY, device=device)
    buffer.extend(create_rows(0, 3))
    buffer.extend(create_rows(3, 2).set("late", torch.ones(2)))
    before = describe(buffer[:])
    for key in ("image", "late"):
        with pytest.raises(ValueError, match=key):
            buffer.extend(create_rows(9, 2).set(key, torch.ones(2, 7)).set(("new", "key"), torch.ones(2)))
    with pytest.raises(IndexError):
        buffer[5] = create_rows(9, 1)[0]
    with pytest.raises(TypeError, match="TensorDict"):
        buffer.add({"number": 1})
    assert (describe(buffer[:]), buffer.write_count) == (before, 5)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("shared", lambda: ReplayBuffer(4, shared=True)),
        ("shared", lambda: ReplayBuffer(4).share()),
        ("storage", lambda: ReplayBuffer(4, storage=LazyTensorStorage(4))),
        ("ndim", lambda: ReplayBuffer(4, sampler=conduit.Fifo(), ndim=2)),
        (
            "sampler",
            lambda: ReplayBuffer(4, sampler=torchrl_data.RandomSampler(), limiter=conduit.MinSize(2)),
        ),
        ("unknown_option", lambda: ReplayBuffer(4, unknown_option=1)),
    ],
)
def test_what_cannot_work_is_rejected_by_name(name, call):
    with pytest.raises(TypeError, match=name):
        call()


@pytest.mark.parametrize("sampler", [conduit.Uniform(), conduit.Prioritized(), conduit.Epochs()])
@pytest.mark.parametrize("seed", [None, 1])
def test_a_seed_fixes_the_samples_and_empty_does_not_restart_them(sampler, seed):
    runs = []
    for run in range(2):
        torch.manual_seed(0 if seed is None else run)
        buffer, samples = ReplayBuffer(100, sampler=sampler, seed=seed), []
        for _ in range(2):
            buffer.extend(create_rows(0, 100))
            samples.append(buffer.sample(8)["number"].tolist())
            buffer.empty()
        runs.append(samples)
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_priorities_are_set_by_position_or_id_and_evicted_ids_are_skipped(device):
    buffer = ReplayBuffer(4, sampler=conduit.Prioritized(alpha=1, eps=0), batch_size=100, device=device)
    buffer.extend(create_rows(0, 4))
    early = buffer.sample()
    assert describe(buffer[early["index"]]["number"]) == describe(early["number"])
    assert buffer.extend(create_rows(4, 2)).tolist() == [0, 1]
    buffer.update_priority(early["index"], 0)
    assert set(buffer.sample()["number"].tolist()) == {4, 5}
    buffer.update_priority(torch.tensor([0, 3, -1]), torch.tensor([0.0, 1.0, 9.0]))
    assert set(buffer.sample()["number"].tolist()) == {3, 5}
    with pytest.raises(IndexError, match="evicted"):
        buffer[early["index"]]
    buffer.update_priority(0, 1000.0)
    buffer.empty()
    buffer.extend(create_rows(0, 2))
    buffer.update_priority(0, 1.0)
    assert buffer.sample()["priority_weight"].unique().tolist() == [1]  # New rows start from 1 again.


@pytest.mark.parametrize("batch_count", [1, 2, 3])
def test_a_trainer_that_keeps_its_iterator_never_waits_for_itself(batch_count):
    buffer = ReplayBuffer(4, sampler=conduit.Epochs(), batch_size=2)
    iterator, batch_total = iter(buffer), 0
    for first in range(0, 24, 4):
        buffer.extend(create_rows(first, 4))
        batches = list(itertools.islice(iterator, batch_count))
        assert all(batch["number"].min() >= first for batch in batches)
        batch_total += len(batches)
        if len(batches) < batch_count:
            iterator = iter(buffer)
    assert batch_total >= 3
    buffer.empty()
    buffer.extend(create_rows(0, 3))
    with pytest.raises(RuntimeError, match="full generation"):
        buffer.sample()


def test_a_queue_passes_rows_and_strings_between_threads(device):
    buffer = ReplayBuffer(4, sampler=conduit.Fifo(), batch_size=2, device=device)

    def write_rows():
        for first in range(0, 20, 2):
            buffer.extend(create_rows(first, 2).set("task", f"task {first}"))

    assert not buffer.can_sample()
    (writer := threading.Thread(target=write_rows, daemon=True)).start()
    for first in range(0, 20, 2):
        batch = buffer.sample()
        assert (batch["number"].tolist(), batch[1]["task"]) == ([first, first + 1], f"task {first}")
    writer.join()


def test_table_options_still_apply(device):
    fields = {"tokens": {"shape": [8], "dtype": "int32", "ragged": True}}
    buffer = ReplayBuffer(
        4, fields=fields, transform=lambda batch: batch | {"n": batch.lengths["tokens"]}, device=device
    )
    buffer.add(TensorDict({"tokens": torch.arange(3)}))
    batch = buffer.sample(2)
    assert (batch["tokens"].tolist(), batch["n"].tolist()) == ([[0, 1, 2]] * 2, [3, 3])


def test_a_loaded_file_can_be_indexed_and_extended(tmp_path):
    table = conduit.Table(4)
    table.extend(create_rows(0, 6).to_dict())
    table.save(tmp_path / "table.h5")
    buffer = ReplayBuffer(5, load=tmp_path / "table.h5")
    assert buffer[:]["number"].tolist() == [2, 3, 4, 5]
    buffer.extend(create_rows(6, 2))
    assert buffer["number"].tolist() == [7, 3, 4, 5, 6]


def transfer_state_dict(source, target, _):
    torch.save(source.state_dict(), file := io.BytesIO())
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def transfer_files(source, target, directory):
    source.dumps(directory)
    target.loads(directory)


@pytest.mark.parametrize(
    ("transfer", "source_name"),
    [
        (transfer_state_dict, "adapter"),
        (transfer_files, "adapter"),
        (transfer_state_dict, "stock"),
        (transfer_files, "stock"),
    ],
)
def test_a_restored_buffer_continues_as_the_stock_buffer_does(transfer, source_name, tmp_path, device):
    pair = Pair(device)
    for first in (0, 10):
        pair.compare(lambda buffer, first=first: buffer.extend(create_rows(first, 8)))
    restored = ReplayBuffer(CAPACITY, device=device)
    transfer(getattr(pair, source_name), restored, tmp_path)
    pair.adapter = restored
    for _ in range(3):
        pair.compare_reads()
        pair.compare(lambda buffer: buffer.extend(buffer[:5].clone()))


def test_a_state_dict_keeps_names_and_strings(device):
    source, target = (ReplayBuffer(4, device=device) for _ in range(2))
    source.extend(create_structured_rows(0, 3).exclude("goal").set("task", "reach"))
    transfer_state_dict(source, target, None)
    assert describe(target[:]) == describe(source[:]) and target[0].names == ["time"]


def test_files_keep_the_table_priorities(tmp_path):
    source, target = (ReplayBuffer(4, sampler=conduit.Prioritized(alpha=1, eps=0)) for _ in range(2))
    source.extend(create_rows(0, 4).set("td_error", torch.eye(4)[2]))
    transfer_files(source, target, tmp_path)
    assert set(target.sample(50)["number"].tolist()) == {2}


def test_a_state_dict_of_version_1_loads():
    """It has the rows 0 to 5 with an axis of 2 in a ring of 4. Only row 3 has a priority."""
    buffer = ReplayBuffer(4, sampler=conduit.Prioritized(alpha=1, eps=0), batch_size=50)
    buffer.load_state_dict(torch.load(Path(__file__).parent / "version_1/torchrl.pt"))
    batch = buffer.sample()
    assert batch["next"].batch_size == (50, 2) and batch["number"].unique().tolist() == [3]
    assert buffer.add(batch[0]) == 2
    assert (buffer["number"][:, 0].tolist(), buffer.write_count) == ([4, 5, 3, 3], 7)


def test_reading_stale_rows_by_position_raises():
    buffer = ReplayBuffer(CAPACITY, max_staleness=0)
    buffer.extend(create_rows(0, 3))
    buffer.table.version = 1
    buffer.extend(create_rows(3, 2))
    for index in (slice(None), torch.tensor([0, 3]), "number"):
        with pytest.raises(IndexError, match="max_staleness"):
            buffer[index]
    assert buffer[3:]["number"].tolist() == [3, 4]


def test_a_queue_stores_empty_text_for_a_missing_key():
    buffer = ReplayBuffer(CAPACITY, sampler=conduit.Fifo())
    buffer.extend(create_rows(0, 1).update({"digest": b"a", "task": "lift"}))
    buffer.extend(create_rows(1, 1))
    batch = buffer.sample(2).to_dict()
    assert batch["digest"] == [b"a", b""]
    assert batch["task"] == ["lift", ""]


def test_a_tensordict_module_is_torchrls_transform():
    module = TensorDictModule(torch.neg, in_keys=["number"], out_keys=["negated"])
    buffer = ReplayBuffer(CAPACITY, transform=module)
    buffer.extend(create_rows(0, 5))
    batch = buffer.sample(4)
    assert torch.equal(batch["negated"], -batch["number"])


@pytest.mark.parametrize("is_assignment", [False, True])
def test_an_interrupt_does_not_separate_a_row_from_its_non_tensor_entries(is_assignment):
    def create_labeled_rows(number):
        return TensorDict({"number": torch.full((2,), number), "label": str(number)}, [2])

    def prepare_write():
        buffer = ReplayBuffer(2)
        buffer.extend(create_labeled_rows(0))
        write = partial(setitem, buffer, slice(0, 2)) if is_assignment else buffer.extend
        return buffer, partial(write, create_labeled_rows(1))

    for event_index in range(0, count_events(prepare_write()[1]), 5):
        buffer, write = prepare_write()
        with interrupt_at(event_index) as tracer:
            write()
        rows = buffer.storage[0:].to_dict()
        assert rows["label"] == [str(number) for number in rows["number"].tolist()], tracer.location
