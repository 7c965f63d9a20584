"""Promise 1: a delivered row is, bit for bit, one row that was added."""

import gc
import math
import weakref
from collections import OrderedDict
from types import MappingProxyType

import numpy as np
import pytest
import torch
from table.helpers import SAMPLERS, assert_same_bits, fields, map_leaves, numbers_in, rows

from conduit_hpc import Fifo, Transitions

DTYPE_NAMES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
complex32 complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2"""
DTYPES = [name for name in DTYPE_NAMES.split() if hasattr(torch, name)]


def random_bits(shape, dtype=torch.uint8, seed=0):
    size, top = math.prod(shape) * dtype.itemsize, 2 if dtype is torch.bool else 256
    values = np.random.default_rng(seed).integers(top, size=max(size, 16), dtype=np.uint8)
    return torch.from_numpy(values)[:size].view(dtype).reshape(shape)


@pytest.fixture(params=["add", "extend"])
def round_trip(request, make_table, device):
    """Sends columns through a queue, row by row or at once."""

    def send(columns, **settings):
        count = len(next(iter(columns.values())))
        table = make_table(count, sampler=Fifo(), **settings)
        if request.param == "extend":
            table.extend(columns)
        else:
            for index in range(count):
                table.add({name: column[index] for name, column in columns.items()})
        batch = table.sample(count)
        assert list(batch) == list(columns)
        assert all(tensor.device.type == device and tensor.is_contiguous() for tensor in batch.values())
        return batch

    return send


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("declared", [False, True], ids=["inferred", "declared"])
@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_keeps_its_bits(round_trip, device, name, declared):
    shapes = {"scalar": (), "matrix": (3, 5)}
    columns = {key: random_bits((40, *shape), getattr(torch, name)) for key, shape in shapes.items()}
    spec = {key: {"shape": shape, "dtype": name} for key, shape in shapes.items()} if declared else None
    for place in {"cpu", device}:
        batch = round_trip({key: column.to(place) for key, column in columns.items()}, fields=spec)
        for key, column in columns.items():
            assert_same_bits(batch[key], column)


@pytest.mark.parametrize("code", "?BHILbhilefdFD")
def test_every_numpy_dtype_keeps_its_bits(round_trip, code):
    column = random_bits((300,), getattr(torch, np.dtype(code).name))
    assert_same_bits(round_trip({"x": column.numpy()})["x"], column)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([True, False], torch.bool),
        ([-(2**63), 2**63 - 1], torch.int64),
        ([0.1, -0.0, math.inf, -math.inf, math.nan], torch.float32),
        ([1j, 2 - 3j], torch.complex64),
        ([[1, 2], [3, 4]], torch.int64),
        ([(1, 2.5), (3.5, 4)], torch.float32),
        ([np.float64(0.1), np.float64(0.2)], torch.float64),
        ([np.int8(-1), np.int8(1)], torch.int8),
        ([torch.tensor(0.5, dtype=torch.float64)] * 2, torch.float64),
    ],
    ids=str,
)
def test_scalars_and_lists_infer_the_dtype_that_torch_would(round_trip, values, dtype):
    assert_same_bits(round_trip({"x": values})["x"], torch.tensor(values, dtype=dtype))


@pytest.mark.parametrize(
    "spec", [None, {"x": {"shape": [2], "dtype": "uint64"}}], ids=["inferred", "declared"]
)
def test_a_list_of_small_and_huge_integers_stays_exact(round_trip, spec):
    values = [[2**64 - 1, 1]]
    assert round_trip({"x": values}, fields=spec)["x"].tolist() == values


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (np.array([0.1, 1e-60, np.inf]), "float32"),
        (torch.tensor([0.1, -3e38, math.inf], dtype=torch.float64), "float32"),
        ([0.1, 65504.0], "float16"),
        ([0.1, 3], "bfloat16"),
        (np.array([0.5, 448], ">f4"), "float8_e4m3fn"),
        (torch.tensor([0.5, 3], dtype=torch.bfloat16), "float32"),
        ([0, 255], "uint8"),
        (np.array([-128, 127]), "int8"),
        (torch.tensor([0, 65535]), "uint16"),
        (np.array([2**63 - 1], np.uint64), "int64"),
        ([0, 1], "bool"),
        ([True, False], "float32"),
        ([1, 2], "complex64"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_values_that_fit_are_converted(round_trip, values, name):
    want = torch.tensor(values if isinstance(values, list) else values.tolist(), dtype=getattr(torch, name))
    assert_same_bits(round_trip({"x": values}, fields={"x": {"dtype": name}})["x"], want)


@pytest.mark.parametrize(
    "dtype", ["float16", "torch.float16", torch.float16, np.float16, np.dtype("f2")], ids=repr
)
def test_a_dtype_may_be_declared_in_any_spelling(round_trip, dtype):
    batch = round_trip({"x": [[1.5, 2.0]]}, fields={"x": {"shape": 2, "dtype": dtype}})
    assert_same_bits(batch["x"], torch.tensor([[1.5, 2]], dtype=torch.float16))


ARRAY_LAYOUTS = {
    "strided": lambda x: x[::2, :, ::2],
    "fortran": np.asfortranarray,
    "negative strides": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "subclass": np.ma.array,
}
TENSOR_LAYOUTS = {
    "strided": lambda x: x[1::2, :, ::2],
    "transposed": lambda x: x.permute(2, 1, 0),
    "expanded": lambda x: x[0, 0].expand(x.shape),
    "offset": lambda x: x.flatten()[1:97].view(4, 4, 6),
    "conjugate": lambda x: (x.float() * (1 + 2j)).conj(),
    "negative bit": lambda x: (x.float() * 1j).conj().imag,
    "requires grad": lambda x: x.requires_grad_() * 2,
    "parameter": torch.nn.Parameter,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", ARRAY_LAYOUTS)
def test_any_array_layout_is_read_by_value(round_trip, layout, name):
    column = ARRAY_LAYOUTS[layout](np.arange(120, dtype=np.float32).reshape(5, 4, 6))
    batch = round_trip({"x": column}, fields={"x": {"shape": column.shape[1:], "dtype": name}})
    assert batch["x"].tolist() == column.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", TENSOR_LAYOUTS)
def test_any_tensor_layout_is_read_by_value(round_trip, device, layout, dtype):
    for place in {"cpu", device}:
        column = TENSOR_LAYOUTS[layout](torch.arange(120, dtype=dtype, device=place).reshape(5, 4, 6))
        got = round_trip({"x": column})["x"]
        assert got.tolist() == column.resolve_conj().resolve_neg().tolist()
        assert not got.requires_grad


@pytest.mark.parametrize(
    "shapes",
    [
        [(0,)],
        [(3,), (0,), (2, 0, 4), ()],
        [(size,) for size in range(1, 70)],
        [(511,), (513,), (4099,)],
        [(index % 19,) for index in range(200)],
    ],
    ids=["no bytes", "some empty", "every small size", "odd and wide", "200 fields"],
)
def test_fields_of_any_size_and_number(round_trip, shapes):
    columns = {f"f{index}": random_bits((9, *shape), seed=index) for index, shape in enumerate(shapes)}
    batch = round_trip(columns)
    for name, column in columns.items():
        assert_same_bits(batch[name], column)


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize("count", [2, 33, 700])
def test_long_writes_of_many_wide_fields(round_trip, count):
    sizes = [1, 63, 64, 65, 511, 512, 513, 1023, 1024, 1025, 4099]
    columns = {f"f{size}": random_bits((count, size), seed=size) for size in sizes}
    batch = round_trip(columns, fields={f"f{size}": {"shape": [size], "dtype": "uint8"} for size in sizes})
    for name, column in columns.items():
        assert_same_bits(batch[name], column)


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("count", "width"),
    [(1, 1), (7, 3), (512, 4), (513, 4), (20_000, 1), (256, 301), (700, 2001), (3, 1_200_001)],
)
def test_batches_of_any_size_hold_whole_rows(make_table, sampler, count, width):
    table = make_table(count + 1, sampler=SAMPLERS[sampler])
    for start in range(0, 3 * count, count):
        table.extend(rows(range(start, start + count), width))
        numbers = numbers_in(table.sample(count))
        assert len(numbers) == count
        assert start - 1 <= min(numbers) <= max(numbers) < start + count


@pytest.mark.parametrize("spec", [None, fields()], ids=["inferred", "declared"])
def test_nested_fields_are_matched_by_name_in_any_mapping(make_table, spec):
    table = make_table(8, fields=spec, sampler=Fifo())
    table.add(rows(0))
    table.add(dict(reversed(rows(1).items())))
    table.add(MappingProxyType({**rows(2), "info": OrderedDict(reversed(rows(2)["info"].items()))}))
    table.extend(table.sample(3))
    assert numbers_in(table.sample(3)) == [0, 1, 2]


def test_field_names_may_look_like_anything(make_table):
    row = {"a.b": 1, "a": {"b": 2, "c": {"": 3}}, "ids": 4, "shape": {"dtype": 5}}
    table = make_table(1, fields=map_leaves(lambda _: {"dtype": "int8"}, row))
    table.add(row)
    assert map_leaves(torch.Tensor.item, table.sample(1)) == row


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_writes_copy_their_input(make_table, convert):
    table = make_table(4, sampler=Fifo())
    for write, numbers in ((table.add, 1), (table.extend, [2, 3])):
        values = map_leaves(lambda array: convert(np.array(array)), rows(numbers))
        write(values)
        map_leaves(lambda array: array.__setitem__(..., 99), values)
    assert numbers_in(table.sample(3)) == [1, 2, 3]


def test_writes_keep_no_autograd_graph(make_table, device):
    table, leaf = (
        make_table(4, sampler=SAMPLERS["prioritized"]),
        torch.ones(2, device=device, requires_grad=True),
    )
    table.extend({"x": leaf * 2}, leaf * 3)
    table.add({"x": leaf.sum()}, leaf.sum())
    table.update_priorities(table.sample(2).ids, leaf.abs())
    reference = weakref.ref(leaf)
    del leaf
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("version", [1, 2**63 - 1, np.int32(7), np.int64(2**62 + 1)], ids=repr)
def test_rows_carry_their_version(make_table, version):
    table = make_table(4, sampler=Fifo())
    table.add(rows(0))
    table.extend(rows([1, 2]), version=version)
    assert table.sample(3).versions.tolist() == [0, int(version), int(version)]
    table.extend(rows([3, 4, 5]))
    assert table.sample(3).versions.tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
def test_tensors_are_stored_by_their_values_however_they_lie(make_table, device, dtype):
    table = make_table(50, fields={"x": {"shape": [2, 3], "dtype": dtype}}, sampler=Fifo())
    values = (torch.arange(60) % 7).to(device, dtype)
    given = [
        values[:12].view(2, 2, 3),
        values[5:17].view(2, 2, 3),
        values[:12].view(3, 2, 2).permute(2, 1, 0),
        values[:24:2].view(2, 2, 3),
        values[:3].expand(2, 2, 3),
        values[:60].view(10, 2, 3)[::10],
    ]
    if dtype.is_floating_point:
        given += [given[0]._neg_view(), given[0].clone().requires_grad_(), torch.nn.Parameter(given[0])]
    for column in given:
        table.extend({"x": column})
        table.add({"x": column[0]})
        assert table.sample(len(column) + 1)["x"].tolist() == [*column.tolist(), column[0].tolist()]
    for bad in [given[0].to_sparse(), given[0].to("meta"), given[0].view(2, 3, 2), given[0][0]]:
        with pytest.raises((TypeError, ValueError), match="'x'"):
            table.extend({"x": bad})
    assert len(table) == 0


def test_a_reward_that_needs_gradients_is_summed(make_table):
    table = make_table(20, view=Transitions(2, 0.5))
    writer = table.writer(1)
    for _ in range(3):
        writer.add({"obs": torch.ones(1, 2), "reward": torch.ones(1, requires_grad=True) * 2})
    assert table.sample(4)["reward"].tolist() == [3] * 4
