"""Pushes and pulls within one process: what they load, what they reject, and how they fail."""

import copy
import random
from collections import OrderedDict, deque
from types import MappingProxyType

import numpy as np
import pytest
import torch
from interrupts import count_events, interrupt_at
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictParams
from torch import nn

from conduit_hpc.plane import load_plan, pacing, weights
from conduit_hpc.plane.checkpoint_slot import CheckpointSlot
from conduit_hpc.plane.idle import IdleDetector
from conduit_hpc.plane.state import decode_state, encode_state
from conduit_hpc.transport import weight_buffers
from conduit_hpc.transport.tensor_block import view_tensors


@pytest.fixture
def buffers():
    return weight_buffers.WeightBuffers()


def push(buffers, source):
    tensors = weights.encode_weights(source, allow_empty=False)
    weights.publish_weights(buffers, buffers.get_version() + 1, tensors)


def pull(buffers, target):
    return weights.WeightPull(buffers, target, lambda _: None).run()


def transfer(buffers, source, target):
    push(buffers, source)
    assert pull(buffers, target) == buffers.get_version()
    return target


def make_network():
    return nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))


def make_wrapped_network():
    network = make_network()
    network[0] = torch.compile(network[0], backend="eager")
    network[1] = nn.DataParallel(torch.compile(network[1], backend="eager"))
    return torch.compile(network.cpu(), backend="eager")


def assert_same_parameters(source, target):
    for expected, actual in zip(source.parameters(), target.parameters(), strict=True):
        assert torch.equal(expected.cpu(), actual.cpu())


class Normalizer(nn.Module):
    _version = 7

    def __init__(self, mean=0.0):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(2))
        self.statistics = {"mean": torch.tensor(mean), "name": f"mean {mean}"}

    def get_extra_state(self):
        return self.statistics

    def set_extra_state(self, state):
        if state["mean"] < 0:
            raise ArithmeticError("mean is negative")
        self.statistics = state

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        self.loaded_version = metadata.get("version")
        if f"{prefix}old_scale" in state:
            state[f"{prefix}scale"] = state.pop(f"{prefix}old_scale").mul_(2)
        super()._load_from_state_dict(state, prefix, metadata, *arguments)


def test_every_kind_of_value_round_trips():
    tied = torch.arange(3.0)
    state = {
        "tensors": [tied, tied, torch.tensor(1 + 2j).conj(), torch.ones(2, 3, dtype=torch.bfloat16).T],
        "arrays": (np.arange(4)[::-1], np.array(3.5), np.float16(2), np.array(["é", "bc"]), np.str_("d")),
        "time": np.datetime64("2020-01-02"),
        (1, None): OrderedDict(set={1}, frozen=frozenset("a"), recent=deque([1.5], 4), bytes=bytearray(b"x")),
        "torch": [torch.Size([2]), torch.device("cpu"), torch.float16, 2**80, 1j, b"", float("inf")],
        "module": make_network().state_dict(),
        "tensordict": TensorDict({"inner": {"x": torch.ones(3)}, "text": "t"}, [3], names=["row"]),
    }
    slot = CheckpointSlot()
    slot.submit_state(encode_state(state, "state"))
    restored = decode_state(view_tensors(slot.request.read()[1]))
    assert repr(restored) == repr(state)
    assert restored["module"]._metadata == state["module"]._metadata
    assert restored["tensordict"].names == ["row"]
    assert restored["tensors"][0].data_ptr() != restored["tensors"][1].data_ptr()


@pytest.mark.parametrize("make_source", [make_network, make_wrapped_network])
@pytest.mark.parametrize("make_target", [make_network, make_wrapped_network])
def test_wrappers_at_any_depth_are_ignored(buffers, make_source, make_target):
    source = make_source()
    assert_same_parameters(source, transfer(buffers, source, make_target()))
    assert_same_parameters(source, transfer(buffers, source.state_dict(), make_source()))


@pytest.mark.parametrize(
    "convert",
    [
        nn.Module.state_dict,
        TensorDict.from_module,
        lambda module: TensorDict.from_module(module).lock_(),
        lambda module: TensorDictParams(TensorDict.from_module(module), no_convert=True),
        lambda module: dict(module.named_children()),
    ],
)
def test_modules_and_mappings_load_into_each_other(buffers, device, convert):
    for convert_source, convert_target in [
        (convert, convert),
        (convert, nn.Identity()),
        (nn.Identity(), convert),
    ]:
        source, target = make_network().to(device), make_network().to(device)
        transfer(buffers, convert_source(source), convert_target(target))
        assert_same_parameters(source, target)


def test_extra_state_and_metadata_load_and_share_no_memory_with_the_buffers(buffers):
    source = nn.Sequential(torch.compile(Normalizer(5.0), backend="eager"))
    target = transfer(buffers, source, nn.Sequential(Normalizer()))
    for _ in range(4):
        push(buffers, nn.Sequential(Normalizer(6.0)))
    assert target[0].statistics == {"mean": 5.0, "name": "mean 5.0"}
    assert target[0].loaded_version == 7


def test_a_load_hook_may_rename_and_modify_its_input_but_not_overflow(buffers):
    state = {"old_scale": torch.ones(2), "_extra_state": Normalizer().statistics}
    push(buffers, state)
    for target in (Normalizer(), Normalizer()):
        pull(buffers, target)
        assert target.scale.tolist() == [2, 2]
    with pytest.raises(ValueError, match="overflows"):
        transfer(buffers, state | {"old_scale": torch.full([2], 1e6)}, target.half())
    assert target.scale.tolist() == [2, 2]


def test_a_module_is_restored_after_its_own_loading_code_fails(buffers):
    target = nn.Sequential(nn.Linear(2, 2), Normalizer(1.0), Normalizer(2.0))
    expected = copy.deepcopy(target)
    with pytest.raises(ArithmeticError):
        transfer(buffers, nn.Sequential(nn.Linear(2, 2), Normalizer(3.0), Normalizer(-1.0)), target)
    with pytest.raises(ValueError, match=r"'2\..*' is in the target alone"):
        transfer(buffers, nn.Sequential(nn.Linear(2, 2), Normalizer(3.0)), target)
    assert_same_parameters(expected, target)
    assert target[1].statistics["mean"] == 1


def test_tied_weights_are_sent_once_and_lazy_modules_materialize(buffers):
    source = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    source[1].weight = source[0].weight
    target = transfer(buffers, source, nn.Sequential(nn.LazyLinear(64), nn.Linear(64, 64)))
    assert len(buffers.view_newest().content) < 2 * source[0].weight.nbytes
    assert all(torch.equal(layer.weight, source[0].weight) for layer in target)


def test_a_nested_target_is_updated_in_place(buffers):
    array, tensor, stack = np.zeros(4, np.float32)[::2], torch.zeros(()), [TensorDict(x=torch.zeros(1))]
    target = {"a": {"array": array, "step": 0}, "b": (tensor, "old"), "c": {}, "d": lazy_stack(stack)}
    source = {"a": {"array": torch.ones(2), "step": 3}, "b": [2.5, "new"], "c": {"x": b"1"}}
    transfer(buffers, source | {"d": {"x": torch.ones(1, 1)}}, target)
    assert (array.tolist(), tensor.item(), stack[0]["x"].item()) == ([1, 1], 2.5, 1)
    assert (target["a"]["step"], target["b"][1], target["c"]) == (3, "new", {"x": b"1"})


def test_a_target_that_was_filled_in_inference_mode_can_be_pulled_into_outside_it(buffers):
    with torch.inference_mode():
        target = transfer(buffers, {"a": torch.zeros(1)}, {})
        module = nn.Linear(1, 1)
    assert transfer(buffers, {"a": torch.ones(1)}, target)["a"] == 1 and not target["a"].is_inference()
    assert_same_parameters(source := nn.Linear(1, 1), transfer(buffers, source, module))


@pytest.mark.parametrize(
    ("pushed", "target", "message"),
    [
        (torch.tensor([1e6, float("nan")]), torch.zeros(2, dtype=torch.float16), "overflows"),
        (torch.tensor([300]), torch.zeros(1, dtype=torch.int8), "overflows"),
        (torch.tensor([-1], dtype=torch.int8), np.zeros(1, np.uint8), "overflows"),
        (np.array([1e300]), torch.zeros(1), "overflows"),
        (70_000, torch.zeros((), dtype=torch.float16), "overflows"),
        (torch.ones(1), torch.zeros(1, dtype=torch.int64), "was pushed as"),
        (torch.ones(2), torch.zeros(2, 1), "was pushed as"),
        ("text", torch.zeros(1), "was pushed as str"),
        (torch.ones(1), 0.5, "was pushed as Tensor"),
        ([torch.ones(1)], [torch.zeros(1)] * 2, "length 1"),
        (torch.ones(1), torch.zeros(1, device="meta"), "meta device"),
        (nn.Linear(1, 1), nn.Linear(1, 1, device="meta"), "meta device"),
        (nn.Linear(1, 1), nn.Linear(1, 1, bias=False), "pushed weights alone"),
        (torch.ones(2), torch.zeros(1).expand(2), "expanded"),
        ({"step": 1}, MappingProxyType({"step": 0}), "immutable"),
    ],
)
def test_a_mismatch_raises_before_the_target_changes(buffers, pushed, target, message):
    first = torch.zeros(1)
    with pytest.raises(ValueError, match=f"'second.*{message}"):
        transfer(buffers, {"first": torch.ones(1), "second": pushed}, {"first": first, "second": target})
    assert first == 0


def test_a_cast_rounds_and_keeps_values_that_are_not_finite(buffers):
    values = torch.tensor([0.1, float("inf"), 6e4])
    assert torch.equal(transfer(buffers, {"a": values}, {"a": torch.zeros(3).half()})["a"], values.half())


@pytest.mark.parametrize("source", [{}, {"a": {}}, nn.ReLU(), nn.LazyLinear(1)])
def test_a_source_without_values_is_rejected(buffers, source):
    with pytest.raises(ValueError, match=r"nothing to push|uninitialized"):
        push(buffers, source)
    assert buffers.get_version() == 0


def test_empty_values_stay_on_the_host_under_another_default_device(buffers):
    source = {"bytes": b"", "array": np.zeros(0), "tensor": torch.zeros(0)}
    with torch.device("meta"):
        target = transfer(buffers, source, {})
    assert target["bytes"] == b"" and target["array"].shape == (0,) and target["tensor"].is_cpu


def make_version(version):
    return {"a": torch.full([64], float(version)), "step": version, "b": torch.full([64], float(version))}


def get_versions(target):
    return {*target["a"].tolist(), target["step"], *target["b"].tolist()}


def test_a_writer_that_dies_before_its_commit_leaves_the_previous_version(buffers):
    for version in range(1, 6):
        push(weight_buffers.WeightBuffers(buffers.paths), make_version(version))
        weight_buffers.WeightBuffers(buffers.paths).begin_write(5000 * version)[:] = 255
        assert pull(buffers, target := {}) == version and get_versions(target) == {version}


def test_a_reader_that_is_slower_than_any_number_of_pushes_gets_one_complete_version(buffers, monkeypatch):
    """Three pushes precede every check of a sequence number, so only a reserved buffer survives."""
    writer, has_version = weight_buffers.WeightBuffers(buffers.paths), weight_buffers._Buffer.has_version
    check_count = 0

    def push_and_check(buffer, version):
        nonlocal check_count
        check_count += 1
        assert check_count < 100, "the reader makes no progress"
        for _ in range(3 if check_count > undisturbed_checks else 0):
            push(writer, make_version(writer.get_version() + 1))
        return has_version(buffer, version)

    push(writer, make_version(1))
    monkeypatch.setattr(weight_buffers._Buffer, "has_version", push_and_check)
    monkeypatch.setattr(weight_buffers, "COPY_CHUNK_BYTES", 128)
    monkeypatch.setattr(weight_buffers, "LEASE_NANOSECONDS", 10**12)
    for undisturbed_checks in (0, 1):  # noqa: B007
        check_count = 0
        buffers._lease_deadline.set(0)
        min_version = buffers.get_version()
        version = pull(buffers, target := make_version(0))
        assert version > min_version and get_versions(target) == {version}


@pytest.mark.parametrize(
    "changes",
    [{"a": torch.zeros(3)}, {"b": "text"}, {"other": 1}, {"step": torch.zeros(2)}],
    ids=["shape", "type", "key", "scalar"],
)
def test_a_pull_that_another_layout_overtakes_loads_the_last_version_with_its_own(
    buffers, monkeypatch, changes
):
    def push_and_write(write, values, is_inference):
        for version in range(buffers.get_version() + 1, 10):
            push(buffers, make_version(version) | (changes if version > 4 else {}))
        write(values)

    push(buffers, make_version(1))
    monkeypatch.setattr(load_plan, "_write_tensor", push_and_write)
    target = make_version(0)
    assert pull(buffers, target) == 4 and get_versions(target) == {4}
    with pytest.raises(ValueError, match=min(changes)):
        pull(buffers, target)
    assert get_versions(target) == {4}

    push(buffers, make_version(10))
    monkeypatch.setattr(buffers, "copy_newest", None)  # Pulls are direct again.
    assert pull(buffers, target) == 10 and get_versions(target) == {10}


def test_an_interrupted_pull_into_custom_loading_code_loads_all_or_nothing(buffers):
    def make_target():
        return {"step": 0, "model": nn.Sequential(Normalizer(0.0), Normalizer(0.0))}

    push(buffers, {"step": 1, "model": nn.Sequential(Normalizer(1.0), Normalizer(1.0))})
    event_count = count_events(lambda: pull(buffers, make_target()))
    for event_index in [
        *random.Random(0).sample(range(event_count), 60),
        *range(event_count - 90, event_count),
    ]:
        target = make_target()
        with interrupt_at(event_index) as tracer:
            pull(buffers, target)
        means = [layer.statistics["mean"].item() for layer in target["model"]]
        assert means == [target["step"]] * 2, tracer.location


@pytest.mark.parametrize(
    ("bytes_per_second", "latency_seconds"), [(1.5e6, 0.0005), (1e9, 0.0005), (1e9, 0.05), (1e10, 0.2)]
)
def test_bursts_fit_the_link_and_do_not_shrink_with_polling_latency(bytes_per_second, latency_seconds):
    pacer = pacing.BurstPacer()
    for _ in range(40):
        link_seconds = pacer.burst_bytes / bytes_per_second
        end_time = 1 + link_seconds + 2 * latency_seconds
        pacer.record_burst(
            byte_count=pacer.burst_bytes, handshake_seconds=latency_seconds, start_time=1, end_time=end_time
        )
    assert 0.005 < link_seconds < 0.012 + latency_seconds
    assert pacer.may_send(end_time, last_table_traffic=0)
    assert not pacer.may_send(end_time + link_seconds / 2, last_table_traffic=1)


def test_a_synchronous_learner_is_idle_only_when_no_step_explains_its_reads():
    def read_running(batch_count, times):
        for now in times:
            detector.record_read(batch_count, now)
        return detector.is_idle()

    detector = IdleDetector(is_synchronous=True)
    assert not read_running(1, [0])
    assert not read_running(1, [1000])  # two reads in one long step
    assert not read_running(2, range(1001, 2500))  # many reads in a step of a similar length
    assert read_running(2, range(2500, 3100))
    assert not read_running(3, [3100])
