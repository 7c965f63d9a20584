"""Promise 9: bad input is refused by name, and the table stays as it was."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from table.helpers import PROPORTIONAL, SAMPLERS, by_number, fields, numbers_in, rows

from conduit_hpc import Fifo, MinSize, Prioritized, Uniform

REFUSED = (ValueError, TypeError)
BAD_PRIORITIES = [-1, -1e-300, math.nan, math.inf, -math.inf, 1e308, "high", 1j]


@pytest.fixture(params=SAMPLERS)
def guarded(request, make_table):
    """A full table and some of its ids. It must end the test like a twin that nobody touched."""
    table, twin = (make_table(8, sampler=SAMPLERS[request.param]) for _ in range(2))
    for each in (twin, table):
        each.extend(rows(range(8)), np.arange(1, 9))
        ids = each.sample(3).ids
    yield table, ids
    assert len(table) == len(twin)
    for each in (twin, table):
        each.add(rows(8))
    count = len(twin) if request.param == "fifo" else 200
    got, want = table.sample(count), twin.sample(count)
    assert numbers_in(got) == numbers_in(want)
    assert torch.equal(got.probabilities, want.probabilities)


def with_info(row, **changes):
    return {**row, "info": {**row["info"], **changes}}


BAD_ROWS = {
    "missing": ("obs", lambda row: {"number": row["number"], "info": row["info"]}),
    "unknown": ("extra", lambda row: {**row, "extra": row["number"]}),
    "renamed": ("ob", lambda row: {key[:2] if key == "obs" else key: value for key, value in row.items()}),
    "nested missing": ("info.bytes", lambda row: {**row, "info": {"reward": row["number"]}}),
    "nested unknown": ("info.extra", lambda row: with_info(row, extra=row["number"])),
    "leaf for a group": ("info", lambda row: {**row, "info": row["number"]}),
    "group for a leaf": ("obs", lambda row: {**row, "obs": {"x": row["obs"]}}),
    "broadcastable": ("obs", lambda row: {**row, "obs": row["obs"][..., :1]}),
    "extra axis": ("info.reward", lambda row: with_info(row, reward=row["number"][..., None])),
    "scalar for a vector": ("info.bytes", lambda row: with_info(row, bytes=1)),
    "whole floats": ("info.bytes", lambda row: with_info(row, bytes=row["obs"] * 1.0)),
    "out of range": ("info.bytes", lambda row: with_info(row, bytes=row["obs"] + 256)),
    "none": ("info.reward", lambda row: with_info(row, reward=None)),
    "strings": ("obs", lambda row: {**row, "obs": row["obs"].astype(str)}),
    "ragged": ("obs", lambda row: {**row, "obs": [[1, 2, 3], [4]]}),
    "masked": ("obs", lambda row: {**row, "obs": np.ma.array(row["obs"], mask=True)}),
    "sparse": ("obs", lambda row: {**row, "obs": torch.from_numpy(row["obs"]).to_sparse()}),
    "no data": ("obs", lambda row: {**row, "obs": torch.from_numpy(row["obs"]).to("meta")}),
    "not a mapping": ("mapping", lambda row: list(row.values())),
}


@pytest.mark.parametrize("fault", BAD_ROWS)
def test_a_bad_row_is_refused_by_name(guarded, fault):
    (table, _), (name, spoil) = guarded, BAD_ROWS[fault]
    for write, numbers in ((table.add, 50), (table.extend, [50, 51])):
        with pytest.raises(REFUSED, match=name):
            write(spoil(rows(numbers)))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_fields_must_agree_on_the_number_of_rows(guarded, count):
    with pytest.raises(ValueError, match="obs"):
        guarded[0].extend({**rows([50, 51]), "obs": rows(range(count))["obs"]})


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("uint8", value) for value in (-1, 256, 1.0, math.nan)],
        *[("int8", value) for value in (-129, 128)],
        *[("bool", value) for value in (2, -1, 1.0)],
        *[("int64", value) for value in (2**63, -(2**63) - 1, 2**70, 0.5)],
        *[("uint64", value) for value in (-1, 2**64)],
        *[("float16", value) for value in (1e5, 100_000)],
        *[("float32", value) for value in (1e39, -1e300, 1j)],
        *[("float8_e4m3fn", value) for value in (1000.0, math.inf)],
        ("float8_e5m2fnuz", -math.inf),
        ("uint16", 65536),
        ("int32", 2**31),
        ("uint32", -1),
        ("bfloat16", 1e39),
        ("complex64", 1e39j),
    ],
)
def test_a_value_that_would_change_is_refused_in_every_form(make_table, dtype, value):
    table = make_table(4, fields={"price": {"dtype": dtype}})
    forms = [(value, [0, value]), (np.array(value)[()], np.array([value]))]
    if forms[1][1].dtype != object:
        tensor = torch.from_numpy(np.array([value], forms[1][1].dtype.name))
        forms.append((tensor[0], tensor))
    for one, many in forms:
        with pytest.raises(REFUSED, match="price"):
            table.add({"price": one})
        with pytest.raises(REFUSED, match="price"):
            table.extend({"price": many})
    assert len(table) == 0


@pytest.mark.parametrize("bad", BAD_PRIORITIES)
def test_a_bad_priority_is_refused(guarded, bad):
    table, ids = guarded
    with pytest.raises(REFUSED, match="priorit"):
        table.add(rows(50), bad)
    with pytest.raises(REFUSED, match="priorit"):
        table.extend(rows([50, 51]), [100, bad])
    with pytest.raises(REFUSED, match="priorit"):
        table.update_priorities(ids, [100, 100, bad])
    with pytest.raises(REFUSED, match="priorit"):
        table.update_priorities(ids, np.array([100, 100, bad]))


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf])
def test_a_bad_priority_in_a_tensor_is_refused(guarded, bad):
    table, ids = guarded
    with pytest.raises(ValueError, match="priorit"):
        table.update_priorities(ids, torch.tensor([100.0, 100.0, bad]))


@pytest.mark.parametrize(
    "bad",
    [[], [1, 2], np.ones(4), np.ones((3, 3)), np.ma.array([9, 9, 9], mask=[0, 1, 0])],
    ids=["none", "too few", "too many", "matrix", "masked"],
)
def test_there_must_be_one_priority_for_each_row(guarded, bad):
    table, ids = guarded
    with pytest.raises(ValueError, match="priorit"):
        table.update_priorities(ids, bad)
    with pytest.raises(ValueError, match="priorit"):
        table.extend(rows([50, 51, 52]), bad)


@pytest.mark.parametrize(("alpha", "eps", "priority"), [(2, 0, 1e200), (2, 1e200, 1), (2000, 1, None)])
def test_a_mass_that_would_overflow_is_refused(make_table, alpha, eps, priority):
    with pytest.raises(ValueError, match=r"priorit|eps"):
        make_table(2, sampler=Prioritized(alpha=alpha, eps=eps)).add(rows(0), priority)


@pytest.mark.parametrize(
    "spoil",
    [lambda ids: ids + 8, torch.neg, lambda ids: ids % 8, torch.Tensor.double, torch.Tensor.int],
    ids=["not yet issued", "negative", "positions", "floats", "truncated"],
)
def test_made_up_ids_are_refused(guarded, spoil):
    table, ids = guarded
    with pytest.raises(REFUSED, match="ids"):
        table.update_priorities(spoil(ids), [100] * 3)


def test_ids_of_another_table_with_the_same_seed_are_refused(guarded, make_table):
    (table, ids), other = guarded, make_table(8)
    other.extend(rows(range(8)))
    with pytest.raises(ValueError, match="ids"):
        table.update_priorities(torch.cat([ids, other.sample(1).ids]), [100] * 4)


def test_ids_of_a_living_table_are_refused_however_many_tables_came_and_went(make_table):
    first = make_table(1)
    first.add({"x": 0})
    ids = first.sample(1).ids.tolist()
    for _ in range(4100):
        later = make_table(1)
        later.add({"x": 0})
        with pytest.raises(ValueError, match="ids"):
            later.update_priorities(ids, [1])


def test_empty_writes_and_updates_change_nothing(guarded):
    table, size = guarded[0], len(guarded[0])
    table.extend(rows([]), [])
    table.update_priorities([], [])
    assert len(table) == size


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("version", -1),
        ("version", 1.5),
        ("version", 2**63),
        ("timeout", -1),
        ("timeout", math.nan),
        ("timeout", "1"),
    ],
)
def test_bad_options_of_a_write_are_refused(guarded, name, value):
    for write, numbers in ((guarded[0].add, 50), (guarded[0].extend, [50])):
        with pytest.raises(REFUSED, match=name):
            write(rows(numbers), **{name: value})


@pytest.mark.parametrize("count", [None, 0, -1, 2.5, True, "2"])
def test_a_bad_batch_size_is_refused(guarded, count):
    with pytest.raises(REFUSED, match="batch_size"):
        guarded[0].sample(count)


@pytest.mark.parametrize(
    "write",
    [
        lambda table: table.add({}),
        lambda table: table.add({1: 1}),
        lambda table: table.add({"x": 1, "y": None}),
        lambda table: table.add({"x": 1, "y": {}}),
        lambda table: table.add({"x": 1e300}),
        lambda table: table.add({"x": 1}, priority=-1),
        lambda table: table.add({"x": 1}, version=-1),
        lambda table: table.extend({"x": 1}),
        lambda table: table.extend({"x": [1], "y": [1, 2]}),
        lambda table: table.extend({"x": [1]}, [1, 2]),
    ],
)
def test_a_refused_first_row_fixes_no_fields(make_table, write):
    table = make_table(4, sampler=PROPORTIONAL)
    with pytest.raises(REFUSED):
        write(table)
    table.add(rows(7))
    assert by_number(table.sample(2), "probabilities") == {7: 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *[({"capacity": value}, "capacity") for value in (0, -1, 1.5, True, "8", math.inf, 2**70)],
        ({"capacity": 10**9, "fields": fields(10**6)}, "memory"),
        ({"sampler": "uniform"}, "sampler"),
        ({"sampler": Uniform}, "sampler"),
        ({"limiter": 5}, "limiter"),
        ({"limiter": MinSize(9)}, "9.*8"),
        ({"sampler": Fifo(), "batch_size": 9}, "8.*9"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": -1}, "seed"),
        *[({"device": value}, "device") for value in ("gpu", "meta", "cuda:99")],
        ({"fields": {}}, "fields"),
        ({"fields": {"obs": {"shape": [2]}}}, "obs"),
        *[
            ({"fields": {"obs": {"dtype": value}}}, "obs")
            for value in ("float33", "tensor", "qint8", object, None)
        ],
        *[({"fields": {"obs": {"dtype": "int8", "shape": value}}}, "obs") for value in ([-1], [1.5], "2")],
        ({"fields": {"obs": {"dtype": "int8", "shpae": [2]}}}, "shpae"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_at_the_start(make_table, settings, message):
    with pytest.raises(REFUSED, match=message):
        make_table(**{"capacity": 8, **settings})


@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "1", None])
@pytest.mark.parametrize(
    ("rule", "name"), [(Prioritized, "alpha"), (Prioritized, "beta"), (Prioritized, "eps"), (MinSize, "n")]
)
def test_rules_refuse_bad_numbers_and_are_immutable(rule, name, value):
    with pytest.raises(REFUSED, match=f"^{name} "):
        rule(**{name: value})
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(rule(1), name, value)


def test_whole_floats_and_numpy_integers_count_as_sizes(make_table):
    table = make_table(1e3, batch_size=np.int32(4))
    assert (table.capacity, table.batch_size) == (1000, 4)
