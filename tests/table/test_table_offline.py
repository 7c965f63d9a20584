import h5py
import pytest
from table import offline
from table.episodes import FINAL_OFFSET

from conduit_hpc import Fifo, Sequences, Transitions
from conduit_hpc.table.saving import loading

LAYOUTS = [offline.minari, offline.d4rl, offline.robomimic]


@pytest.fixture(autouse=True, params=[100, 1 << 20])
def chunks(request, monkeypatch):
    monkeypatch.setattr(loading, "CHUNK_BYTES", request.param)


@pytest.mark.parametrize("view", [Transitions(), Transitions(3, 0.5, 2), Sequences(4, 2)])
@pytest.mark.parametrize("write", LAYOUTS)
def test_every_window_of_a_data_set_is_drawn_with_its_ending(make_table, tmp_path, write, view):
    write(path := tmp_path / "data")
    table, diary = make_table(100, view=view, load=path), offline.diary_of(view)
    assert len(table) == len(diary.places)
    assert set(diary.check(table.sample(2000))) == set(filter(diary.is_complete, diary.places))


def transitions(table):
    batch = table.sample(len(table))
    columns = batch["obs"]["number"], batch["next_obs"]["number"], batch["terminated"], batch["truncated"]
    return list(zip(*(column.tolist() for column in columns), strict=True))


@pytest.mark.parametrize("write", LAYOUTS)
def test_without_a_view_rows_are_whole_transitions_in_order(make_table, tmp_path, write):
    write(path := tmp_path / "data")
    want = []
    for numbers, ending in offline.episodes():
        want += [(n, n + 1, False, False) for n in numbers[:-1]]
        want += [(numbers[-1], FINAL_OFFSET + numbers[-1], ending == "terminated", ending == "truncated")]
    assert transitions(make_table(100, sampler=Fifo(), load=path)) == want


def test_an_old_d4rl_files_timeouts_are_found_from_its_successors_or_else_asked_for(make_table, tmp_path):
    offline.d4rl(path := tmp_path / "data")
    want = transitions(make_table(100, sampler=Fifo(), load=path))
    with h5py.File(path, "r+") as file:
        del file["timeouts"]
    assert transitions(make_table(100, sampler=Fifo(), load=path)) == want
    with h5py.File(path, "r+") as file:
        del file["next_observations"]
    with pytest.raises(ValueError, match="add `timeouts`"):
        make_table(100, load=path)


def test_without_successors_no_transition_crosses_an_episodes_end(make_table, tmp_path):
    offline.d4rl(path := tmp_path / "data", successors=False)
    want = []
    for numbers, ending in offline.episodes():
        want += [(n, n + 1, False, ending == "truncated" and n == numbers[-2]) for n in numbers[:-1]]
        want += [(numbers[-1], 0, True, False)] * (ending == "terminated")
    assert transitions(make_table(100, sampler=Fifo(), load=path)) == want
    batch = make_table(100, view=Transitions(gamma=0.5), load=path).sample(2000)
    columns = batch["obs"]["number"], batch["next_obs"]["number"], batch["discount"]
    assert set(zip(*(c.tolist() for c in columns), strict=True)) == {
        (a, b, 0.5 * (not end)) for a, b, end, _ in want
    }


def test_minaris_pictures_and_tuples(make_table, tmp_path):
    offline.minari_with_pictures(path := tmp_path / "main_data.hdf5")
    seen = make_table(2, sampler=Fifo(), load=path).sample(2)["next_obs"]
    assert seen["0"].tolist() == [100, 200] and seen["1"].shape == (2, 32, 32, 3)
    assert seen["1"].float().mean((1, 2, 3)).tolist() == pytest.approx([100, 200], abs=2)


def test_declared_fields_pick_and_convert(make_table, tmp_path):
    offline.robomimic(path := tmp_path / "data")
    fields = {"obs": {"number": {"dtype": "int32"}}, "reward": {"dtype": "float64"}}
    batch = make_table(100, fields=fields, view=Transitions(), load=path).sample(1)
    assert list(batch) == ["obs", "reward", "next_obs", "discount"] and list(batch["obs"]) == ["number"]
    with pytest.raises(ValueError, match="field 'goal' is missing"):
        make_table(100, fields=fields | {"goal": {"dtype": "bool"}}, load=path)


def test_what_cannot_be_loaded_whole_is_refused(make_table, tmp_path):
    offline.d4rl(path := tmp_path / "data")
    with pytest.raises(ValueError, match="77 steps, and the capacity is 76"):
        make_table(76, load=path)
    with pytest.raises(FileNotFoundError, match="absent"):
        make_table(100, load=tmp_path / "absent")
    with h5py.File(path, "r+") as file:
        del file["actions"]
        file["actions"] = [1, 2]
    with pytest.raises(ValueError, match="/actions has only 2 rows"):
        make_table(100, load=path)
    h5py.File(path, "w").close()
    with pytest.raises(ValueError, match="Minari, D4RL or robomimic"):
        make_table(100, load=path)
    path.write_text("obs,action")
    with pytest.raises(ValueError, match="cannot load"):
        make_table(100, load=path)
