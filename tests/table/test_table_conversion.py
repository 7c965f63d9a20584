"""Input that NumPy would silently convert to wrong numbers."""

from collections import UserDict, deque

import numpy as np
import pytest
import torch

from conduit_hpc import Fifo, Prioritized, Transitions

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")


class MaskedSource:
    """Like a netCDF4 variable, it has a mask only once it is converted."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.array([1, 0], mask=[False, True])


class NullableColumn:
    """Like an Arrow array, it converts a null to NaN."""

    null_count = 1

    def __array__(self, dtype=None, copy=None):
        return np.array([1.0, np.nan])


def make_masked_tensor(mask=(True, False)):
    return torch.masked.masked_tensor(torch.tensor([1, 0]), torch.tensor(mask))


# Each function returns two elements, of which the second is masked.
MASKED_PAIRS = {
    "array": lambda: np.ma.array([1, 0], mask=[False, True]),
    "constant in a list": lambda: [1, np.ma.masked],
    "scalars in a tuple": lambda: (np.ma.array(1), np.ma.array(0, mask=True)),
    "constant in a deque": lambda: deque([1, np.ma.masked]),
    "tensor": make_masked_tensor,
    "array protocol": MaskedSource,
    "null": NullableColumn,
}


@pytest.fixture(params=MASKED_PAIRS.values(), ids=MASKED_PAIRS)
def masked_pair(request):
    return request.param()


def expect_masked_error(name):
    return pytest.raises(ValueError, match=f"{name}'? has masked values")


@pytest.mark.parametrize("declaration", [None, {}, {"ragged": True}], ids=["inferred", "fixed", "ragged"])
def test_masked_values_are_rejected_at_any_depth(make_table, masked_pair, declaration):
    fields = None if declaration is None else {"value": {"shape": [2], "dtype": "float32", **declaration}}
    table = make_table(4, fields=fields)
    with expect_masked_error("value"):
        table.add({"value": masked_pair})
    for rows in ([[1, 1], masked_pair], (np.ones(2), masked_pair)):
        with expect_masked_error("value"):
            table.extend({"value": rows})
    with expect_masked_error("value"):
        make_table(4).extend({"value": [([masked_pair],)]})
    assert len(table) == 0


def test_masked_priorities_and_ids_are_rejected(make_table, masked_pair):
    table = make_table(4, sampler=Prioritized())
    table.extend({"value": [1, 2]})
    with expect_masked_error("priorities"):
        table.extend({"value": [3, 4]}, masked_pair)
    with expect_masked_error("priorities"):
        table.update_priorities(table.sample(2).ids, masked_pair)
    with expect_masked_error("ids"):
        table.update_priorities(masked_pair, [5, 5])
    assert len(table) == 2 and table.sample(8).probabilities.tolist() == [0.5] * 8


@pytest.mark.parametrize("argument", ["terminated", "truncated", "mask", "priority", "final_obs"])
def test_a_writer_rejects_masked_arguments(make_table, masked_pair, argument):
    table = make_table(4, view=Transitions())
    arguments = {"terminated": True, "final_obs": [2, 2], argument: masked_pair}
    with pytest.raises(ValueError, match="has masked values"):
        table.writer(2).add({"obs": [1.0, 1.0], "reward": [0.0, 0.0]}, **arguments)
    assert len(table) == 0


@pytest.mark.parametrize("texts", [np.ma.array(["a", "b"], mask=[False, True]), ["a", np.ma.masked]])
def test_masked_text_is_rejected(make_table, texts):
    with expect_masked_error("text"):
        make_table(4).extend({"text": texts})


def test_a_mask_that_hides_nothing_is_accepted(make_table):
    table = make_table(2, sampler=Fifo())
    table.extend({"value": [np.ma.array([3, 4], mask=False)]})
    table.add({"value": make_masked_tensor(mask=(True, True))})
    assert table.sample(2)["value"].tolist() == [[3, 4], [1, 0]]


@pytest.mark.parametrize(
    "values",
    [[np.uint64(2**60 + 1), -1], (np.array(2**53 + 1, np.uint64), np.array(1)), [1, 2**63 + 1]],
    ids=["scalars", "arrays", "beyond int64"],
)
def test_mixed_signed_and_unsigned_integers_keep_every_digit(make_table, values):
    table = make_table(2, sampler=Fifo())
    table.extend({"value": values})
    assert table.sample(2)["value"].tolist() == list(map(int, values))


def test_an_unsigned_id_does_not_wrap_around(make_table):
    table = make_table(2, sampler=Prioritized())
    table.add({"value": 1})
    with pytest.raises(ValueError, match=r"ids must be below 2\*\*63"):
        table.update_priorities(np.array([2**64 - 1], np.uint64), [1.0])


def test_a_mapping_is_not_stored_as_its_keys(make_table):
    table = make_table(2, fields={"value": {"shape": [2], "dtype": "int64"}})
    with pytest.raises(TypeError, match="'value' holds values, not a mapping"):
        table.extend({"value": [UserDict({0: 7, 1: 8})]})


def test_a_list_that_contains_itself_is_rejected(make_table):
    cycle = [1]
    cycle.append(cycle)
    with pytest.raises(ValueError, match="'value' is nested more than 64 levels"):
        make_table(2).add({"value": cycle})
