"""Promise 2: a batch is the caller's."""

import copy
import gc

import numpy as np
import pytest
import torch
from table.helpers import PROPORTIONAL, SAMPLERS, map_leaves, numbers_in, rows

host = pytest.mark.host


def saved_for_backward(tensor):
    weight = torch.ones_like(tensor, requires_grad=True)
    loss = (weight * tensor).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def through(hold, read=lambda alias: alias):
    def keep(tensor):
        alias = hold(tensor)
        return lambda: read(alias)

    return keep


def storage_values(storage):
    return torch.empty(0, device=storage.device).set_(storage)


# Each takes a tensor and returns a function that reads its values through an alias.
ALIASES = [
    pytest.param(through(lambda x: x), id="tensor"),
    pytest.param(through(lambda x: x.T, lambda x: x.T), id="view"),
    pytest.param(through(lambda x: x.unbind(), torch.stack), id="rows"),
    pytest.param(through(lambda x: x.detach()), id="detach"),
    pytest.param(through(lambda x: x.data), id="data"),
    pytest.param(through(torch.nn.Parameter), id="parameter"),
    pytest.param(through(torch.from_dlpack), id="dlpack"),
    pytest.param(through(torch.utils.dlpack.to_dlpack, torch.from_dlpack), id="dlpack capsule"),
    pytest.param(through(lambda x: x.untyped_storage(), storage_values), id="storage"),
    pytest.param(through(lambda x: x.share_memory_()), id="shared memory"),
    pytest.param(saved_for_backward, id="autograd"),
    pytest.param(through(lambda x: x.numpy()[:]), id="numpy", marks=host),
    pytest.param(through(np.from_dlpack), id="numpy dlpack", marks=host),
    pytest.param(through(lambda x: memoryview(x.numpy()), np.array), id="memoryview", marks=host),
]


@pytest.fixture
def table(make_table):
    table = make_table(100, sampler=PROPORTIONAL)
    table.extend(rows(range(100)), np.arange(1, 101), version=3)
    return table


@pytest.mark.parametrize("keep", ALIASES)
def test_any_alias_keeps_its_values(make_table, keep):
    table = make_table(100)
    table.extend({"other": np.arange(100), "x": torch.arange(400.0).view(100, 4)})
    tensor = table.sample(16)["x"]
    want, read = tensor.flatten().tolist(), keep(tensor)
    del tensor
    for _ in range(20):
        table.sample(16)
    assert read().flatten().tolist() == want


def test_a_view_of_a_dtype_that_numpy_lacks_keeps_its_values(make_table):
    table = make_table(100)
    table.extend({"x": torch.arange(100, dtype=torch.bfloat16)})
    view = table.sample(16)["x"][1:]
    want = view.tolist()
    for _ in range(20):
        table.sample(16)
    assert view.tolist() == want


def test_many_batches_outlive_their_rows_and_their_table(make_table):
    table, kept = make_table(8), []
    for step in range(100):
        table.extend(rows([step] * 8))
        kept.append(table.sample(4 + step % 2))
    del table
    gc.collect()
    assert [set(numbers_in(batch)) for batch in kept] == [{step} for step in range(100)]


def test_attributes_describe_the_draw_however_late_they_are_read(table):
    batch = table.sample(16)
    table.extend(rows(range(100, 200)), np.full(100, 1e-3), version=4)
    table.sample(16)
    priorities = np.array(numbers_in(batch)) + 1
    assert batch.probabilities.tolist() == pytest.approx(priorities / 5050)
    assert batch.weights.tolist() == pytest.approx(1 / priorities)
    assert batch.versions.tolist() == [3] * 16


@pytest.mark.parametrize(
    "change",
    [lambda x: x.zero_(), lambda x: x.unsqueeze_(0), lambda x: x.requires_grad_(x.is_floating_point())],
    ids=["values", "shape", "requires grad"],
)
def test_changing_a_batch_changes_no_later_one(table, change):
    for _ in range(10):
        batch = table.sample(16)
        assert len(numbers_in(batch)) == 16
        assert batch.ids.all() and not batch["info"]["reward"].requires_grad
        map_leaves(change, {**batch, "ids": batch.ids, "weights": batch.weights})
        batch["info"].clear()
        del batch


def test_a_deep_copy_is_a_batch_too(table):
    batch = table.sample(16)
    twin = copy.deepcopy(batch)
    assert (numbers_in(twin), twin.ids.tolist()) == (numbers_in(batch), batch.ids.tolist())


def test_inference_mode_does_not_leak_into_later_batches(make_table, device):
    with torch.inference_mode():
        table = make_table(4)
        table.add({"x": torch.ones(2, device=device)})
        table.sample(3)
    table.add({"x": torch.ones(2, device=device)})
    assert saved_for_backward(table.sample(3)["x"].mul_(2))().tolist() == [[2, 2]] * 3


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    {
        "ids": torch.int64,
        "versions": torch.int64,
        "probabilities": torch.float64,
        "weights": torch.float32,
    }.items(),
)
def test_attributes_have_one_value_a_row_on_the_tables_device(make_table, device, sampler, name, dtype):
    table = make_table(8, sampler=SAMPLERS[sampler], batch_size=5)
    table.extend(rows(range(8)))
    values = getattr(table.sample(), name)
    assert (values.shape, values.dtype, values.device.type) == ((5,), dtype, device)
