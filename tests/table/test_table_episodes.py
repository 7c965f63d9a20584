"""The cases at episode ends that other buffers got wrong, and what writers refuse."""

import numpy as np
import psutil
import pytest
import torch
from table.episodes import observations, step_fields, steps
from table.helpers import map_leaves

from conduit_hpc import Epochs, Fifo, MinSize, SamplesPerInsert, Sequences, Transitions


def windows(table, key="obs"):
    """Each distinct window as plain values, by its first observation."""
    batch = {name: value.tolist() for name, value in table.sample(500).items()}
    rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    return {np.ravel(row[key])[0]: row for row in rows}


@pytest.mark.parametrize(
    ("flags", "discount"),
    [({"truncated": True}, 0.25), ({"terminated": True}, 0), ({"terminated": True, "truncated": True}, 0)],
)
def test_a_time_limit_bootstraps_from_the_final_observation(make_table, flags, discount):
    table = make_table(16, view=Transitions(3, 0.5))
    writer = table.writer()
    writer.add({"obs": 0.0, "action": 0, "reward": 1})
    writer.add({"obs": 1.0, "action": 1, "reward": 2}, final_obs=99.0, **flags)
    writer.add({"obs": 2.0, "action": 2, "reward": 100.5})
    assert windows(table) == {
        0: {"obs": 0, "action": 0, "reward": 2, "next_obs": 99, "discount": discount},
        1: {"obs": 1, "action": 1, "reward": 2, "next_obs": 99, "discount": 2 * discount},
    }
    assert len(table) == 3


def test_a_flush_does_not_split_an_episode(make_table):
    table = make_table(16, view=Transitions(3, 0.5))
    writer = table.writer()
    for obs, reward in enumerate([1, 2, 4, 8, 16, 32]):
        writer.add({"obs": obs, "reward": reward})
        table.flush()
    assert windows(table).keys() == {0, 1, 2}
    assert windows(table)[2] == {"obs": 2, "reward": 12, "next_obs": 5, "discount": 0.125}


def test_a_step_is_not_drawn_before_its_successor_is_known(make_table):
    table = make_table(8, view=Transitions())
    table.writer().add({"obs": 0, "reward": 0})
    table.writer().add({"obs": 1, "reward": 0})  # another writer, so no successor
    with pytest.raises(TimeoutError, match="draws a step once the 1 after it"):
        table.sample(1, timeout=0)


def test_episodes_of_one_step_fill_the_whole_capacity_in_bounded_memory(make_table):
    table = make_table(150, view=Transitions(frame_stack=2))
    writer, before = table.writer(50), psutil.Process().memory_info().rss
    for first in range(0, 20_000, 50):
        obs = np.arange(first, first + 50, dtype=np.int32)[:, None].repeat(5000, 1)
        writer.add({"obs": obs, "reward": np.zeros(50)}, truncated=True, final_obs=-obs)
    assert psutil.Process().memory_info().rss - before < 100e6  # of the 400 MB that went by
    batch = table.sample(2000)
    assert len(table) == 150 and set(batch["obs"][:, 0, 0].tolist()) == set(range(19_850, 20_000))
    assert torch.equal(batch["next_obs"], torch.stack([batch["obs"][:, 1], -batch["obs"][:, 0]], 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int16])
def test_a_writer_takes_tensors_on_the_tables_device(make_table, device, dtype):
    fields = step_fields() | {"reward": {"dtype": dtype}}
    table = make_table(16, fields=fields, view=Transitions(2, 0.5))
    writer = table.writer(2)
    for first, done in [(1, [False, False]), (3, [True, False])]:
        step = steps([first, first + 1]) | {"reward": np.array([4, 8])}
        step, final_obs = (
            map_leaves(lambda x: torch.from_numpy(x).to(device), x) for x in (step, observations([9, 0]))
        )
        done, mask = torch.tensor(done, device=device), torch.tensor([True, first == 1], device=device)
        writer.add(
            step | {"reward": step["reward"].to(dtype)},
            torch.zeros(2, device=device),
            done,
            final_obs,
            mask=mask,
        )
    batch = table.sample(50)
    got = zip(
        batch["action"].tolist(), batch["reward"].tolist(), batch["next_obs"]["number"].tolist(), strict=True
    )
    assert set(got) == {(1, 6, 9), (3, 4, 9)} and len(table) == 3
    assert batch["reward"].dtype == (dtype if dtype == torch.float64 else torch.float32)


def test_final_observations_may_come_as_gymnasium_gives_them(make_table):
    table = make_table(8, fields=step_fields(), view=Transitions())
    final_obs = np.array([None, observations(7), None], object)
    table.writer(3).add(steps([1, 2, 3]), [True, False, False], [False, True, False], final_obs)
    batch = table.sample(50)
    assert set(zip(batch["action"].tolist(), batch["next_obs"]["number"].tolist(), strict=True)) == {
        (1, 0),
        (2, 7),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"truncated": [True, False]}, "needs its final_obs"),
        ({"truncated": True, "final_obs": observations([1, 2, 3])}, "final_obs has 3 rows"),
        ({"terminated": True, "final_obs": {"number": [1, 2]}}, "final_obs: field 'obs.image' is missing"),
        ({"terminated": [0.5, 0]}, "terminated must be true or false"),
        ({"mask": [True]}, r"mask has shape \[1\]"),
        ({"priority": [1, 2, 3]}, "3 priorities for 2"),
        ({"priority": -1}, "priority"),
        ({"step": steps([1, 2, 3]), "terminated": True}, "3 rows, not one for each of 2"),
        ({"step": steps([1, 2]) | {"action": [0.5, 1]}}, "action"),
    ],
)
def test_a_bad_step_is_refused_and_the_episode_goes_on(make_table, change, message):
    table = make_table(16, fields=step_fields(), view=Transitions())
    writer = table.writer(2)
    writer.add(steps([1, 2]))
    with pytest.raises((TypeError, ValueError), match=message):
        writer.add(**{"step": steps([8, 9])} | change)
    writer.add(steps([3, 4]))
    batch = table.sample(50)
    assert len(table) == 4 and (batch["next_obs"]["number"] == batch["action"] + 2).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler": Fifo(), "view": Transitions()}, "Fifo lets go of rows"),
        ({"sampler": Epochs(2), "view": Sequences(2)}, "Epochs lets go of rows"),
        ({"sampler": Fifo(), "limiter": SamplesPerInsert(1, 1, 9)}, "drop the limiter"),
        ({"sampler": Epochs(2), "limiter": MinSize(2)}, "drop the limiter"),
        ({"view": Sequences(16)}, "needs 17 steps"),
        ({"view": Transitions}, "view must be"),
        ({"view": Transitions(), "fields": {"obs": {"dtype": "int8"}}}, "needs a field 'reward'"),
        ({"view": Sequences(2), "fields": {"state": {"dtype": "int8"}}}, "needs a field 'obs'"),
        (
            {"view": Transitions(), "fields": step_fields() | {"next_obs": {"dtype": "int8"}}},
            "'next_obs' is made",
        ),
        ({"view": Sequences(2), "fields": step_fields() | {"mask": {"dtype": "bool"}}}, "'mask' is made"),
        (
            {
                "view": Transitions(2),
                "fields": step_fields() | {"reward": {"shape": [2], "dtype": "float32"}},
            },
            "one real number",
        ),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_when_the_table_is_made(make_table, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_table(16, **settings)


def test_a_table_too_small_for_its_environments_says_so(make_table):
    table = make_table(8, view=Transitions(2))
    writer = table.writer(4)
    for first in range(1, 40, 4):
        writer.add(steps(range(first, first + 4)))
    with pytest.raises(TimeoutError, match="too small for a window of each environment"):
        table.sample(1, timeout=0)


def test_views_and_writers_go_together(make_table):
    with pytest.raises(TypeError, match=r"table.writer\(\)"):
        make_table(8, view=Transitions()).add(steps(1))
    with pytest.raises(TypeError, match="needs a table with a view"):
        make_table(8).writer()
    with pytest.raises(ValueError, match="write 4 at a time"):
        make_table(99, view=Transitions(), limiter=SamplesPerInsert(2, 1, 4)).writer(4)
    for bad in (
        lambda: Transitions(0),
        lambda: Transitions(gamma=1.5),
        lambda: Sequences(2, 0),
        lambda: Epochs(0),
    ):
        with pytest.raises(ValueError):
            bad()


def test_a_tuple_that_may_be_an_lstms_state_is_refused(make_table):
    table, state = make_table(8, view=Sequences(1)), (torch.zeros(2, 5), torch.ones(2, 5))
    writer, step = table.writer(2), {"obs": (np.zeros(3), np.ones(3)), "reward": (0.0, 1.0)}
    with pytest.raises(ValueError, match="field 'state' is a tuple"):
        writer.add(step | {"state": state}, True)
    writer.add(step | {"state": list(state)}, True)
    assert len(table) == 2


@pytest.mark.parametrize("name", ["done", "dones", "terminals", "truncations", "timeout"])
def test_an_ending_that_only_a_field_tells_of_is_refused(make_table, name):
    with pytest.raises(ValueError, match=f"field '{name}' is true"):
        make_table(8, view=Transitions()).writer().add({"obs": 0, "reward": 0.0, name: True})
