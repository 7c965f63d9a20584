"""A batch's fields stay aligned with its attributes, which are independent of torch's modes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from conduit_hpc import Batch, Fifo, Prioritized, Sequences
from conduit_hpc.table.delivered import Delivered
from conduit_hpc.table.recipe import Recipe
from conduit_hpc.table.schema import Schema
from conduit_hpc.table.spec import TableSpec

ROW_COUNT = 4  # It is also the width of `obs`.
FIELDS = {
    "value": {"dtype": "float32"},
    "obs": {"shape": [ROW_COUNT], "dtype": "float32"},
    "steps": {"shape": [7, 3], "dtype": "float32"},
    "tokens": {"shape": [9], "dtype": "int32", "ragged": True},
    "text": {"dtype": "str", "shape": [8]},
}
ATTRIBUTES = ["ids", "versions", "probabilities", "weights"]


def sample_with_transform(make_table, transform):
    table = make_table(ROW_COUNT, fields=FIELDS, sampler=Fifo(), transform=transform)
    for index in range(ROW_COUNT):
        row = {"value": index, "obs": np.ones(ROW_COUNT), "steps": np.ones((7, 3)), "text": "a"}
        table.add(row | {"tokens": [1] * (index + 1)})
    return table.sample(ROW_COUNT)


def make_delivery(transform, device, view=None, fields=FIELDS):
    recipe = Recipe(Schema.declared(fields), TableSpec(64, view=view, transform=transform))
    return Delivered.of(recipe, ROW_COUNT, device)


def filter_in_place(batch):
    batch["value"] = batch["value"][batch["value"] > 0]
    return batch


def pack_tokens(batch):
    offsets = torch.nn.functional.pad(batch.lengths["tokens"].cumsum(0), (1, 0))
    is_real = torch.arange(batch["tokens"].shape[1], device=offsets.device) < batch.lengths["tokens"][:, None]
    return {"tokens": batch["tokens"][is_real], "offsets": offsets}


MISALIGNING_TRANSFORMS = {
    "filter": lambda batch: {"kept": batch["value"][batch["value"] > 0]},
    "filter in place": filter_in_place,
    "filter beside other fields": lambda batch: batch | {"inner": {"half": batch["value"][:2]}},
    "filter of rows as wide as the batch": lambda batch: {"obs": batch["obs"][:2]},
    "filter of text": lambda batch: batch | {"text": batch["text"][1:]},
    "one row": lambda batch: batch | {"value": batch["value"][:1]},
    "augmentation": lambda batch: {"twice": batch["steps"].repeat(2, 1, 1)},
    "flattened time axis": lambda batch: {"flat": batch["steps"].flatten(0, 1)},
    "only a statistic": lambda batch: {"mean": batch["value"].mean()},
}
ALIGNED_TRANSFORMS = {
    "scalar": lambda batch: batch | {"mean": batch["value"].mean(), "label": "train"},
    "feature statistic": lambda batch: batch | {"mean": batch["steps"].mean((0, 1), keepdim=True)},
    "time-major": lambda batch: {"steps": batch["steps"].transpose(0, 1)},
    "stacked views": lambda batch: {"views": torch.stack([batch["obs"]] * 2), "text": [batch["text"]] * 2},
    "packed ragged field": pack_tokens,
}


@pytest.mark.parametrize("transform", MISALIGNING_TRANSFORMS.values(), ids=MISALIGNING_TRANSFORMS)
def test_a_change_of_the_row_count_is_rejected_in_a_sample_and_at_a_jobs_startup(
    make_table, device, transform
):
    with pytest.raises(ValueError, match="changed the number of rows: for a batch of 4 rows, it returned '"):
        sample_with_transform(make_table, transform)
    with pytest.raises(ValueError, match="changed the number of rows"):
        make_delivery(transform, device)


@pytest.mark.parametrize("transform", ALIGNED_TRANSFORMS.values(), ids=ALIGNED_TRANSFORMS)
def test_outputs_that_keep_all_rows_are_accepted_and_fit_a_jobs_slot(make_table, device, transform):
    batch = sample_with_transform(make_table, transform)
    delivery = make_delivery(transform, device)
    assert len(batch.ids) == ROW_COUNT
    assert len(delivery.tensors_of(batch, ROW_COUNT)) == len(delivery.schema.fields)


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, lambda tensor: tensor.numpy(force=True)])
def test_the_rows_of_lists_and_arrays_are_counted(make_table, convert):
    batch = sample_with_transform(make_table, lambda batch: {"out": convert(batch["value"])})
    assert list(batch["out"]) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"'out' of shape \[3\]"):
        sample_with_transform(make_table, lambda batch: {"out": convert(batch["value"][1:])})


def test_a_transform_in_one_process_may_return_other_objects(make_table):
    batch = sample_with_transform(make_table, lambda batch: {"graph": SimpleNamespace(**batch)})
    assert batch["graph"].value.tolist() == [0, 1, 2, 3]


def test_text_that_outgrows_a_jobs_slot_is_rejected(make_table, device):
    def transform(batch):
        return {"text": [text * 5000 if text == "a" else text for text in batch["text"]]}

    batch = sample_with_transform(make_table, transform)
    with pytest.raises(
        ValueError, match=r"20,000 bytes of text for 'text', and a batch holds at most 16,416"
    ):
        make_delivery(transform, device).tensors_of(batch, ROW_COUNT)


def test_a_jobs_slot_takes_an_empty_batch_of_nested_text(device):
    delivery = make_delivery(None, device, Sequences(2), {"obs": {"dtype": "str"}})
    flags = torch.empty((0, 2), dtype=torch.bool)
    batch = Batch({"obs": [], "mask": flags, "terminated": flags, "truncated": flags})
    assert [tensor.shape for tensor in delivery.tensors_of(batch, ROW_COUNT)] == [(0,), *[(0, 2)] * 3, (0, 0)]


@pytest.fixture
def prioritized_table(make_table):
    table = make_table(4, sampler=Prioritized())
    table.extend({"value": np.arange(4.0)}, [1, 2, 3, 4], version=3)
    return table


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.device("meta")])
@pytest.mark.parametrize("name", ATTRIBUTES)
def test_an_attribute_does_not_depend_on_the_mode_of_its_first_read(prioritized_table, name, mode):
    batch = prioritized_table.sample(8)
    with mode():
        getattr(batch, name)
    attribute = getattr(batch, name)
    assert attribute.device == prioritized_table.device
    scale = torch.ones(8, dtype=torch.float64, device=attribute.device, requires_grad=True)
    (scale * attribute).sum().backward()
    assert torch.equal(scale.grad, attribute.double())


def test_changing_a_batch_in_place_alters_neither_the_table_nor_another_batch(prioritized_table):
    def describe_rows(batch):
        columns = [getattr(batch, name).tolist() for name in ATTRIBUTES]
        return set(zip(batch["value"].tolist(), *columns, strict=True))

    batch = prioritized_table.sample(200)
    sibling = batch.with_fields({"value": batch["value"].clone()})
    expected = describe_rows(batch)
    for tensor in (batch["value"], *(getattr(batch, name) for name in ATTRIBUTES)):
        tensor.fill_(-1)
    assert describe_rows(sibling) == describe_rows(prioritized_table.sample(200)) == expected
