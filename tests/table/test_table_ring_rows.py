"""`Table.get_ring_rows`, against a dict from ring position to row."""

import numpy as np
import pytest

from conduit_hpc import Fifo, Table


@pytest.mark.parametrize("origin", [0, 3, -2])
def test_a_position_selects_the_newest_stored_row(origin, device):
    table = Table(5, device=device)
    positions = [4, 0, 0, -1, 2, 5, 1, 3]
    assert len(table.get_ring_rows(positions, origin).ids) == 0
    rows = {}
    for number in range(14):
        if number == 8:
            table.clear()
            rows.clear()
        table.add({"number": number, "other": 0.0})
        rows[(number - origin) % 5] = number
        expected = [rows[position] for position in positions if position in rows]
        batch = table.get_ring_rows(positions, origin, fields=["number"])
        assert list(batch) == ["number"] and batch["number"].tolist() == expected
        assert batch.ids.tolist() == table.get_ids(expected).tolist()


def test_dequeued_rows_are_omitted(device):
    queue = Table(4, sampler=Fifo(), device=device)
    queue.extend({"number": np.arange(4)})
    queue.sample(3)
    queue.add({"number": 4})
    assert queue.get_ring_rows(range(4))["number"].tolist() == [4, 3]
