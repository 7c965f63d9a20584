"""Keyed tables, on every layout of ranks."""

import numpy as np
import pytest
import torch
from job_suite import Suite, on_ranks


def columns(numbers):
    return {
        "tokens": [np.arange(n % 5, dtype=np.int32) + n for n in numbers],
        "score": torch.tensor(list(numbers), dtype=torch.bfloat16),
        "image": np.array(numbers, np.uint8)[:, None, None] * np.ones((2, 3), np.uint8),
        "frames": [[np.full(2, n, np.float32)] * (1 + n % 3) for n in numbers],
        "note": [b"x" * n for n in numbers],
    }


def plain(got):
    cells = {name: its.unbind() if isinstance(its, torch.Tensor) else its for name, its in got.items()}
    return {
        name: [
            np.asarray(c).tolist() if isinstance(c, list) else getattr(c, "tolist", lambda c=c: c)()
            for c in its
        ]
        for name, its in cells.items()
    }


class Keyed(Suite):
    @on_ranks()
    def test_rows_are_read_by_id_in_any_order_from_any_client(me):
        table, mine = me.plane.keyed("rows"), range(10 * me.index, 10 * me.index + 10)
        table.put(mine, columns(mine))
        me.share()
        mixed = np.random.default_rng(me.index).integers(10 * len(me.everyone), size=50).tolist()
        for ids in (mine, mixed, [0], range(5, 15)):
            got = table.get(ids, columns([0]))
            assert (
                plain(got) == plain(columns(ids)) and got["tokens"].is_nested and not got["image"].is_nested
            )
            got["image"].zero_()

    @on_ranks()
    def test_columns_are_added_overwritten_and_cleared(me):
        table, ids = me.plane.keyed("rows"), [-5, 2**62, 777]
        if me.is_first:
            table.put(ids, {"a": [1, 2, 3], "b": [1.0, 2.0, 3.0]})
        me.share()
        held = table.get(ids, "a")["a"]
        me.share()
        if me.is_last:
            table.put(
                ids[1:],
                {
                    "a": [20, 30],
                    "c": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
                },
            )
            table.clear([777, 778])
        me.share()
        assert plain(table.get(ids[:2], ["a", "b"])) == {"a": [1, 20], "b": [1, 2]} and held.tolist() == [
            1,
            2,
            3,
        ]
        assert plain(table.get(ids[1:2], "c")) == {"c": [[1]]}
        for row, name in [(777, "b"), (-5, "c")]:
            with pytest.raises(KeyError, match=f"row {row} of 'rows' has no column '{name}'"):
                table.get([row], name)

    @on_ranks()
    def test_memory_is_bounded_and_comes_back_and_bad_input_changes_nothing(me):
        table, row = me.plane.keyed("small"), [me.index]
        for turn in range(30):
            table.put(row, {"x": np.full((1, 10_000), turn)})
        with pytest.raises(MemoryError, match=r"keyed\.small\.memory"):
            table.put(row, {"x": np.zeros((1, 1_000_000))})
        for ids, bad in [
            (row * 2, [1, 2]),
            (row, [1, 2]),
            ([50, 51], [np.ones((1, 2)), np.ones((1, 3))]),
            (row, ["text"]),
        ]:
            with pytest.raises((ValueError, TypeError), match=r"ids|'x'"):
                table.put(ids, {"x": bad})
        assert table.get(row, "x")["x"].unique().tolist() == [29]

    @on_ranks()
    def test_a_large_puts_memory_is_used_again_only_once_nobody_needs_it(me):
        table, row, held = me.plane.keyed("rows"), 1000 + me.index, []
        table.put([-row], {"x": np.full((1, 200_000), -1)})
        for turn in range(12):
            table.put([row], {"x": np.full((1, 200_000 + 50_000 * (turn % 5)), turn)})
            got = table.get([row], "x")["x"]
            assert got.shape[1] == 200_000 + 50_000 * (turn % 5) and (got == turn).all()
            held += [got] * (turn % 4 == 0)
        assert [its.unique().item() for its in (table.get([-row], "x")["x"], *held)] == [-1, 0, 4, 8]
        assert len(table._counter.packer._kept) <= 8
        table.clear([row, -row])

    @on_ranks()
    def test_a_read_never_mixes_two_puts(me):
        table = me.plane.keyed("rows")
        for turn in range(40):
            table.put([900, 901], {"p": [turn + 100 * me.index] * 2, "q": [turn + 100 * me.index] * 2})
            assert len(torch.cat(list(table.get([901, 900], ["p", "q"]).values())).unique()) == 1
