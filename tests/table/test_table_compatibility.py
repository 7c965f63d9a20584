"""Files of other format versions, and priorities that are loaded under other settings."""

import json
from pathlib import Path

import h5py
import pytest
from table.helpers import by_number, rows

from conduit_hpc import Prioritized, Table, Transitions, Uniform

# Steps 0 to 9 were written to a table of 8 rows, as a terminated episode and a truncated one of 5 steps each.
# Step n has obs [n, -n], n % 4 tokens, reward n, priority (n + 1) ** 2 and version n.
VERSION_1_FILE = Path(__file__).with_name("version_1.h5")


def assert_has_version_1_rows(table):
    batch = table.sample(500)
    steps = batch["obs"][:, 0].long().tolist()
    assert set(steps) == set(range(2, 10))
    assert batch.versions.tolist() == steps
    assert batch.probabilities.tolist() == pytest.approx([(step + 1) / 52 for step in steps])
    assert batch["tokens"].tolist() == [([step] * (step % 4) + [0] * 3)[:3] for step in steps]
    assert batch.lengths["tokens"].tolist() == [step % 4 for step in steps]
    columns = [batch["reward"].tolist(), batch["discount"].tolist(), batch["next_obs"][:, 0].tolist()]
    assert dict(zip(steps, zip(*columns, strict=True), strict=True)) == {
        2: (3.5, 0.25, 4),
        3: (5, 0, 4.5),
        4: (4, 0, 4.5),
        5: (8, 0.25, 7),
        6: (9.5, 0.25, 8),
        7: (11, 0.25, 9),
        8: (12.5, 0.25, 9.5),
        9: (9, 0.5, 9.5),
    }


def test_a_version_1_table_loads_completely_and_is_saved_as_version_2(tmp_path, device):
    table = Table.load(VERSION_1_FILE, device=device)
    assert (table.sampler, table.view, table.inserted) == (Prioritized(0.5, 1, 0), Transitions(2, 0.5), 10)
    assert table.sample(6)["obs"][:, 0].tolist() == [8, 8, 7, 6, 8, 4]  # as the saved table continued
    assert_has_version_1_rows(table)
    table.save(new_path := tmp_path / "table.h5")
    assert_has_version_1_rows(Table.load(new_path, device=device))
    with h5py.File(VERSION_1_FILE) as old_file, h5py.File(new_path) as new_file:
        assert (old_file.attrs["version"], new_file.attrs["version"]) == (1, 2)


def test_a_newer_manifest_is_rejected_by_version_whatever_its_keys(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": "conduit_hpc", "version": 3}))
    with pytest.raises(ValueError, match="has format version 3, and this release reads versions 1 to 2"):
        Table.load(tmp_path)


@pytest.fixture
def load_with_sampler(make_table, tmp_path):
    def save_and_load(saved_sampler, sampler, priorities):
        table = make_table(4, sampler=saved_sampler)
        table.extend(rows(range(len(priorities))), priorities)
        table.save(tmp_path / "table.h5")
        return make_table(4, sampler=sampler, load=tmp_path / "table.h5")

    return save_and_load


@pytest.mark.parametrize(
    "saved_sampler",
    [Prioritized(alpha=0), Prioritized(alpha=1e-12), Prioritized(alpha=60), Prioritized(eps=1e12)],
    ids=repr,
)
def test_a_change_that_needs_lost_priorities_is_rejected(load_with_sampler, saved_sampler):
    with pytest.raises(ValueError, match="do not preserve the priorities that alpha=1 and eps=1e-06 need"):
        load_with_sampler(saved_sampler, Prioritized(alpha=1), [1, 2])
    for sampler in (saved_sampler, Prioritized(alpha=0, beta=1, eps=0), Uniform()):
        assert len(load_with_sampler(saved_sampler, sampler, [1, 2])) == 2


def test_a_change_under_which_a_priority_overflows_is_rejected(load_with_sampler):
    with pytest.raises(ValueError, match=r"has had the priority 1e\+200"):
        load_with_sampler(Prioritized(alpha=1), Prioritized(alpha=2), [1, 1e200])


@pytest.mark.parametrize("alpha", [tenths / 10 for tenths in range(1, 21)])
def test_a_zero_priority_stays_zero_when_eps_is_removed(load_with_sampler, alpha):
    table = load_with_sampler(Prioritized(alpha), Prioritized(alpha=1, beta=1, eps=0), [0, 1, 4])
    assert by_number(table.sample(100), "weights") == pytest.approx({1: 1, 2: 0.25})
