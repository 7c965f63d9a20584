import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conduit_hpc import cli
from conduit_hpc.config import load, load_fabric
from conduit_hpc.planning import costs
from conduit_hpc.planning.costs import Costs, Stage
from conduit_hpc.planning.job import JobError
from conduit_hpc.planning.offline import plan_on
from conduit_hpc.planning.scheduler import Pace, delivery_loss, schedule_delivery, schedule_ingestion

WIDE, NARROW = (Costs(100e-6, Stage(batch, 0), Stage(batch / 256, 0)) for batch in (0.02, 20e-6))


def plan_for(*overrides, width=4, nodes=1):
    table = {"capacity": 4096, "batch_size": 256, "fields": {"obs": {"shape": [width], "dtype": "uint8"}}}
    job, _ = load({"learners": {"device": "cpu"}, "tables": {"replay": table}}, overrides)
    return plan_on(job, load_fabric("dgx-a100"), nodes)


def grain(*overrides, width=4):
    return plan_for(*overrides, width=width).tables[0].grain


GRAIN = grain()


def test_a_slower_learner_gets_fresher_batches():
    depths = [schedule_delivery(GRAIN, NARROW, Pace(step)).prefetch for step in (0.001, 0.1, 0.3, 5)]
    assert depths == sorted(depths, reverse=True) and depths[0] >= 12 and depths[-1] == 2


def test_overlap_goes_off_only_where_it_would_take_the_learners_core_and_save_nothing():
    assert schedule_delivery(GRAIN, WIDE, Pace(0.05, crowding=1)).prefetch == 0
    assert schedule_delivery(GRAIN, WIDE, Pace(0.05, crowding=0)).prefetch > 0
    assert schedule_delivery(GRAIN, NARROW, Pace(0.05, crowding=1)).prefetch > 0
    assert schedule_delivery(GRAIN, WIDE._replace(batch=Stage(0.02, 0.02)), Pace(0.05, 1)).prefetch > 0
    assert schedule_delivery(grain("schedule.overlap=true"), WIDE, Pace(0.05, crowding=1)).prefetch > 0
    assert not schedule_ingestion(GRAIN, WIDE, Pace(1e-4, crowding=1, rows=1000)).overlap
    assert schedule_ingestion(GRAIN, WIDE, Pace(1e-4, crowding=0, rows=1000)).overlap
    assert schedule_ingestion(GRAIN, NARROW, Pace(1e-4, crowding=1)).overlap


def test_faster_writers_get_longer_segments():
    lengths = [schedule_ingestion(GRAIN, NARROW, Pace(gap)).segment for gap in (0.1, 1e-3, 1e-5)]
    assert lengths[0] == 1 < lengths[1] < lengths[2]


@given(st.floats(-5, 1), st.floats(-6, -2.5), st.floats(0, 1), st.randoms())
def test_a_pace_that_jitters_settles_on_a_schedule_near_the_best(step, copy, crowding, random):
    its, chosen, changes = Costs(100e-6, Stage(10**copy, 0), Stage(0, 0)), None, 0
    for _ in range(50):
        pace = Pace(10**step * random.uniform(0.97, 1.03), crowding)
        before, chosen = chosen, schedule_delivery(GRAIN, its, pace, chosen)
        changes += before != chosen
        best = min(delivery_loss(its, pace, choice) for choice in GRAIN.deliveries)
        assert pace.seconds + delivery_loss(its, pace, chosen) <= 1.1 * (pace.seconds + best)
    assert changes <= 3


@pytest.mark.parametrize(
    ("overrides", "delivering", "ingesting"),
    [
        (["overlap=false"], (0, 1), (False, 1)),
        (["overlap=false", "delivery=true", "prefetch=7"], (7, 4), (False, 1)),
        (["delivery=false", "segment=33"], (0, 1), (True, 33)),
        (["prefetch=40", "steps=5", "ingestion=no"], (40, 5), (False, 1)),
        (["steps=20", "segment=1"], (20, 20), (True, 1)),
    ],
)
def test_the_job_file_pins_any_choice(overrides, delivering, ingesting):
    pinned = grain(*(f"schedule.{override}" for override in overrides))
    for its, pace in [(WIDE, Pace(1, 1)), (NARROW, Pace(1e-5))]:
        assert schedule_delivery(pinned, its, pace) == delivering
        assert schedule_ingestion(pinned, its, pace) == ingesting


def test_more_steps_a_round_than_the_prefetch_are_refused():
    with pytest.raises(JobError, match=r"schedule\.steps.*prefetch of 2"):
        grain("schedule.prefetch=2", "schedule.steps=3")


def test_depth_keeps_to_memory_and_freshness():
    assert grain(width=1 << 20).prefetch == 4 and grain(width=1 << 23).prefetch == 2
    assert grain("tables.replay.sampler=prioritized").prefetch == 5
    stale = grain("tables.replay.max_staleness=1")
    assert stale.prefetch == 3 and not stale.bursts
    assert (
        grain("tables.replay.sampler=fifo", "tables.replay.max_staleness=1", "schedule.prefetch=4").prefetch
        == 0
    )


def test_costs_follow_the_fabric_map():
    def batch(*overrides, width):
        plan = plan_for("placement.rows=even", *overrides, width=width, nodes=2)
        return costs.predicted(plan, plan.tables[0], plan.all("owner")[0]).batch

    narrow, wide = batch(width=1 << 16), batch(width=1 << 18)
    assert wide.link == pytest.approx(4 * narrow.link, rel=0.05) and wide.copy > 3 * narrow.copy
    assert batch("learners.count=2", width=1 << 16).link == 0 < narrow.link


def test_plan_shows_the_choices_for_a_step(capsys):
    command = ["plan", "dqn_cartpole", "--fabric", "frontier"]
    assert cli.main([*command, "--step", "5000", "--json"]) == 0
    schedule = json.loads(capsys.readouterr().out)["tables"]["replay"]["schedule"]
    assert schedule["delivery"] == {"overlap": True, "prefetch": 2, "steps": 1}
    assert cli.main([*command, "schedule.ingestion=false"]) == 0
    assert "10 ms: delivery 8 batches ahead, 4 a round; ingestion without overlap" in capsys.readouterr().out
