"""Seats, devices and refusals, on invented fabrics with rows spread evenly."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from planning.fabrics import node_type, nodes_of

from conduit_hpc import config
from conduit_hpc.planning.job import JobError
from conduit_hpc.planning.placer import place

TABLE = {"capacity": 1000, "batch_size": 8, "fields": {"obs": {"shape": [256], "dtype": "float32"}}}


def plan_for(ranks, *overrides, gpus=0):
    nodes = nodes_of([node_type("plain", gpus)] * len(ranks), ranks)
    plan = place(
        config.load({"tables": {"replay": TABLE}, "placement": {"rows": "even"}}, overrides)[0], nodes
    )
    assert all(rank in nodes[seat.node].ranks for rank, seat in enumerate(plan.seats))
    return plan


@given(st.lists(st.integers(2, 9), min_size=1, max_size=6), st.integers(0, 3), st.integers(1, 50), st.data())
def test_every_rank_gets_one_seat_and_an_owner_on_its_node(ranks, gpus, capacity, data):
    owners = data.draw(st.integers(len(ranks), sum(ranks) - 1))
    learners = data.draw(st.integers(1, sum(ranks) - owners))
    counts = {"owner": owners, "learner": learners, "actor": sum(ranks) - owners - learners}
    overrides = [f"{role}s.count={count}" for role, count in counts.items()]
    plan = plan_for(ranks, *overrides, f"tables.replay.capacity={capacity}", gpus=gpus)
    for role, count in counts.items():
        assert [seat.index for seat in plan.all(role)] == list(range(count))
    homes = plan.all("owner")
    for seat in plan.seats:
        assert homes[seat.owner].node == seat.node
        assert seat.gpu in (range(gpus) if gpus and seat.role != "actor" else [None])
        assert seat.role != "owner" or seat.owner == seat.index
    assert all(seat.role == "owner" for seat in plan.seats[: len(ranks)])  # each node's first rank
    shards = plan.tables[0].capacities
    assert sum(shards) == capacity and max(shards) - min(shards) <= 1


def test_on_1024_gpus_each_learner_shares_one_with_its_own_owner():
    plan = plan_for([24] * 128, "learners.count=1024", "actors.count=1024", gpus=8)
    places = [(seat.node, seat.gpu) for seat in plan.all("owner")]
    assert len(set(places)) == 1024
    assert all(places[seat.owner] == (seat.node, seat.gpu) for seat in plan.all("learner"))
    assert set(Counter(seat.owner for seat in plan.seats).values()) == {3}


def test_a_learner_is_served_from_its_own_gpu_when_that_has_an_owner():
    plan = plan_for([7], "learners.count=4", "owners.count=3", gpus=2)
    assert [plan.all("owner")[seat.owner].gpu for seat in plan.all("learner")] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("overrides", "table", "devices"),
    [
        ([], True, ["cuda:0", "cuda:0", "cpu"]),
        (["learners.device=cpu"], False, ["cpu", "cpu", "cpu"]),
        (["tables.replay.device=cpu"], False, ["cuda:0", "cuda:0", "cpu"]),
        (["learners.device=cpu", "tables.replay.device=cuda"], True, ["cuda:0", "cpu", "cpu"]),
        (["actors.device=auto"], True, ["cuda:0", "cuda:0", "cuda:1"]),
    ],
)
def test_devices_of_the_table_and_of_owner_learner_and_actor(overrides, table, devices):
    plan = plan_for([3], "actors.count=1", *overrides, gpus=2)
    assert (plan.tables[0].on_device, [seat.device for seat in plan.seats]) == (table, devices)


@pytest.mark.parametrize(
    ("overrides", "depths"),
    [([], range(2, 17)), (["schedule.prefetch=1"], [1]), (["schedule.overlap=false"], [0])],
)
def test_the_schedule_sets_the_prefetch_depth(overrides, depths):
    grain = plan_for([2], *overrides).tables[0].grain
    assert grain.prefetch in depths and grain.slots > max(grain.prefetch, 1)


def of_replay(*settings):
    return [f"tables.replay.{setting}" for setting in settings]


@pytest.mark.parametrize(
    ("ranks", "gpus", "overrides", "message"),
    [
        ([1], 0, [], "needs 2 ranks .* but 1 were started: pass -n 2"),
        ([5], 0, ["owners.count=2"], "needs 3 ranks .* but 5 were started"),
        ([1, 1], 0, ["owners.count=1"], "each of the 2 nodes needs an owner"),
        ([2], 0, ["learners.device=cuda"], "learners.device is cuda, .* no GPU on node0"),
        ([2], 0, of_replay("device=cuda"), "tables.replay.device is cuda"),
        ([2], 1, ["placement.path=device_rma", "learners.device=cpu"], "placement.path"),
        (
            [2],
            0,
            of_replay("capacity=1e8"),
            r"replay.capacity: .* 96.1 GiB of host memory, which is 38.5 GiB more .* 2 such nodes",
        ),
        ([3], 0, of_replay("capacity=1e8"), "capacity of 59,8[0-9,]+ would fit"),
        ([2], 1, of_replay("capacity=8e7"), "replay.capacity: .* GPU and host memory"),
        ([3], 0, of_replay("split=[[1, 1]]"), "replay.split .* 2 owners"),
        ([2], 0, of_replay("view=transitions"), "replay.fields: .*reward"),
        ([2], 0, of_replay("transform=math:sqrt"), "replay.transform fails on a batch of zeros"),
        (
            [3],
            0,
            ["learners={count: 2, independent: true}", *of_replay("sampler=epochs")],
            "cannot be independent",
        ),
        (
            [3],
            0,
            [
                "learners.count=2",
                *of_replay("limiter={kind: samples_per_insert, ratio: 2, min_size: 4, tolerance: 5}"),
            ],
            "sample 16 rows",
        ),
        ([2], 0, of_replay("batch_size=1e8"), "tables.replay.batch_size: batches on their way"),
        ([2], 0, of_replay("capacity=1e18"), "tables.replay.*capacity"),
        ([2], 0, of_replay("sampler=lifo"), "tables.replay.sampler: .*uniform.* not 'lifo'"),
        ([2], 0, of_replay("sampler={kind: prioritized, alfa: 1}"), "sampler: unknown key 'alfa'"),
        ([2], 0, of_replay("sampler={kind: prioritized, alpha: -1}"), "sampler: alpha"),
        ([2], 0, of_replay("limiter=min_size"), "limiter: min_size needs the key 'n'"),
        ([2], 0, of_replay("limiter={kind: min_size, n: 1001}"), "1,001 rows, but the capacity is 1,000"),
        ([3], 0, ["learners.count=2", *of_replay("sampler=fifo", "capacity=15")], "15 rows .* 2 learners"),
        ([2], 0, of_replay("fields.obs.dtype=float33"), "tables.replay.fields: .*float33"),
        ([2], 0, of_replay("fields.obs.shap=[1]"), "tables.replay.fields: .*shap"),
        ([2], 0, of_replay("fields.obs.shape=[-1]"), "tables.replay.fields: .*obs"),
        ([2], 0, of_replay("fields={}"), "tables.replay.fields"),
    ],
)
def test_a_job_that_cannot_run_is_refused_by_its_key(ranks, gpus, overrides, message):
    with pytest.raises(JobError, match=message):
        plan_for(ranks, *overrides, gpus=gpus)


@pytest.mark.parametrize(
    ("ranks", "gpus", "overrides", "shards"),
    [
        ([2, 1], 0, of_replay("capacity=1e8"), (50_000_000, 50_000_000)),
        ([3], 2, of_replay("capacity=2e7"), (10_000_000, 10_000_000)),
        ([2], 1, of_replay("capacity=2e7", "device=cpu"), (20_000_000,)),
    ],
    ids=["more nodes", "more GPUs", "on the host"],
)
def test_a_table_too_big_for_one_memory_fits_elsewhere(ranks, gpus, overrides, shards):
    assert plan_for(ranks, *overrides, gpus=gpus).tables[0].capacities == shards
