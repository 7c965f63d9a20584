"""The placer's choices, against exhaustive search with a cost model written apart from its own."""

import itertools

import numpy as np
import pytest
from planning.fabrics import GIB, link, node_type, nodes_of

from conduit_hpc import config
from conduit_hpc.planning.offline import plan_on
from conduit_hpc.planning.placer import forecast, place

ROW, BATCH = 1 << 16, 32
RARELY_WRITTEN = {"kind": "samples_per_insert", "ratio": 1e6, "min_size": 1, "tolerance": 1e9}


def table(gibibytes, **more):
    fields = {"obs": {"shape": [ROW], "dtype": "uint8"}}
    return {"capacity": int(gibibytes * GIB / ROW), "batch_size": BATCH, "fields": fields, **more}


def job_of(*overrides, **tables):
    return config.load({"tables": tables}, overrides)[0]


def splits(parts, steps):
    """Every way to share out 1 in this many steps."""
    cuts = itertools.combinations_with_replacement(range(steps + 1), parts - 1)
    return np.diff([[0, *cut, steps] for cut in cuts]) / steps


def seconds_over_nodes(shares, learners, gather, send, receive):
    """Of three nodes, at most one has spare rows or at most one lacks them, so the flows are fixed."""
    supply = shares * learners.sum()
    spare, lack = np.maximum(supply - learners, 0), np.maximum(learners - supply, 0)
    flows = np.outer(spare, lack) / max(lack.sum(), 1e-12)
    owners = supply / gather + (flows / np.minimum.outer(send, receive)).sum(0)
    return BATCH * ROW * max(*owners, *(spare / send), *(lack / receive))


@pytest.mark.parametrize("seed", range(30))
def test_on_unlike_nodes_no_capacity_breaks_and_no_placement_is_5_percent_faster(seed):
    random = np.random.default_rng(seed)
    gather, send, receive = 10 ** random.uniform([[9.5], [8], [9]], [[10.5], [10], [10]], (3, 3))
    memory, count = random.uniform(4, 40, 3), int(random.integers(1, 3))
    size = random.uniform(0.1, 0.8) * 0.9 * memory.sum()
    kinds = [
        node_type(
            f"type{n}",
            0,
            link("host", "host", gather=gather[n]),
            link("nic*", "network", rma=send[n]),
            link("network", "nic*", rma=receive[n]),
        )
        for n in range(3)
    ]
    job = job_of(
        f"learners.count={count}", f"actors.count={3 - count}", replay=table(size, limiter=RARELY_WRITTEN)
    )
    plan = place(job, nodes_of(kinds, [2, 2, 2], list(memory * GIB)))
    rows = np.array(plan.tables[0].capacities)
    assert rows.sum() == job.tables["replay"].capacity and (rows * (ROW + 8) <= 0.9 * memory * GIB).all()

    learners = np.bincount([seat.node for seat in plan.all("learner")], minlength=3)
    ours = seconds_over_nodes(rows / rows.sum(), learners, gather, send, receive)
    best = min(
        seconds_over_nodes(shares, np.bincount(seats, minlength=3), gather, send, receive)
        for seats in itertools.combinations(range(3), count)
        for shares in splits(3, 40)
        if (shares * size <= 0.9 * memory - 0.1).all()
    )
    assert ours <= 1.05 * best and forecast(plan).seconds == pytest.approx(ours, rel=0.01)


@pytest.mark.parametrize("seed", range(20))
def test_over_gpus_and_tiers_no_capacity_breaks_and_no_placement_is_5_percent_faster(seed):
    random = np.random.default_rng(seed)
    peers, to_host = 10 ** random.uniform(10, 11.3, 2), 10 ** random.uniform(10, 10.7)
    links = [link("gpu0", f"gpu{n + 1}", device_rma=rate) for n, rate in enumerate(peers)]
    kind = node_type("gpus", 3, link("host", "gpu*", gather=to_host), *links)
    free, size = random.uniform(8, 16, 3), random.uniform(2, 60)
    job = job_of("placement.reserve=4GiB", replay=table(size, limiter=RARELY_WRITTEN))
    plan = place(job, nodes_of([kind], [4], gpu_memory=[int(gpu * GIB) for gpu in free]))
    placed, room = plan.tables[0], np.append(free - [5.1, 1.1, 1.1], 57)
    on_gpus = np.bincount([owner.gpu for owner in plan.all("owner")], placed.device_rows)
    ours = np.append(on_gpus, placed.spec.capacity - on_gpus.sum()) / placed.spec.capacity
    assert (ours * size <= room + 0.1).all()

    def seconds(shares):
        """The learner's owner fetches from each place in turn."""
        return shares @ np.array([1 / 600e9, *(1 / 600e9 + 1 / peers), 1 / to_host])

    grid = splits(4, 40)
    assert seconds(ours) <= 1.05 * seconds(grid[(grid * size <= room).all(1)]).min()


def held_by_gpu(plan, index=0):
    placed = plan.tables[index]
    held = {
        owner.gpu: rows * ROW / GIB
        for owner, rows in zip(plan.all("owner"), placed.device_rows, strict=True)
        if rows
    }
    return held, (placed.spec.capacity - sum(placed.device_rows)) * ROW / GIB


@pytest.mark.parametrize("machine", ["frontier", "lumi-g"])
@pytest.mark.parametrize(
    ("size", "gpus", "on_host"),
    [
        (40, {0}, False),
        (100, {0, 1}, False),
        (160, {0, 1, 6}, False),
        (480, set(range(8)), False),
        (700, set(range(8)), True),
    ],
)
def test_on_mi250x_rows_go_to_the_fastest_neighbours_and_last_to_the_host(machine, size, gpus, on_host):
    plan = plan_on(job_of(replay=table(size)), config.load_fabric(machine), 1)
    held, host = held_by_gpu(plan)
    assert (set(held), host > 0, len(plan.all("owner"))) == (gpus, on_host, len(gpus))
    assert held[0] == pytest.approx(min(size, 47), abs=0.1)
    assert [seat.numa for seat in plan.seats if seat.gpu == 0] == [3, 3]


def test_a_queue_takes_the_fastest_memory_before_a_busier_replay_buffer():
    tables = {"replay": table(10, batch_size=512), "rollouts": table(10, sampler="epochs")}
    plan = place(job_of(**tables), nodes_of([node_type("one", 1)], [2]))
    assert held_by_gpu(plan, 1) == ({0: 10}, 0) and 0 < held_by_gpu(plan)[0][0] < 1


def test_gpus_that_share_a_nic_share_its_bandwidth():
    """Independent learners draw half of their rows from the other node."""
    overrides = ["learners={count: 16, independent: true}", "placement.rows=even"]
    expected = forecast(plan_on(job_of(*overrides, replay=table(100)), config.load_fabric("frontier"), 2))
    assert expected.loads[0, "nic0 → network"] == pytest.approx(2 * 0.5 * BATCH * ROW / 25e9)


def test_learners_go_to_the_nodes_with_gpus_and_the_others_keep_what_does_not_fit():
    kinds = [node_type("plain"), node_type("gpus", 2)]
    plan = place(job_of("learners.count=2", "actors.count=3", replay=table(100)), nodes_of(kinds, [4, 4]))
    assert [(seat.node, seat.gpu) for seat in plan.all("learner")] == [(1, 0), (1, 1)]
    assert [(seat.node, seat.gpu) for seat in plan.all("owner")] == [(0, None), (1, 0), (1, 1)]
    assert plan.tables[0].capacities[0] * ROW / GIB == pytest.approx(100 - 22 - 57.5, abs=0.5)


def test_each_learner_is_routed_to_its_own_neighbour():
    plan = plan_on(job_of("learners.count=4", replay=table(400)), config.load_fabric("frontier"), 1)
    owners, learners = plan.all("owner"), plan.all("learner")
    pairs = {(owners[owner].gpu, learners[learner].gpu) for owner, learner, _ in plan.tables[0].routes}
    assert pairs == {(1, 0), (3, 2), (5, 4), (7, 6)}


@pytest.mark.parametrize(("rma", "two_sided", "path"), [(1e9, 1.05e9, "rma"), (1e9, 2e9, "two_sided")])
def test_each_link_gets_its_faster_path(rma, two_sided, path):
    kind = node_type("plain", 0, link("nic*", "network", rma=rma, two_sided=two_sided))
    assert place(job_of(replay=table(1)), nodes_of([kind] * 2, [3, 1])).paths == (("rma", path),) * 2


@pytest.mark.parametrize(("machine", "nodes"), [("frontier", 128), ("perlmutter", 256), ("dgx-a100", 128)])
def test_on_1024_gpus_balanced_shards_need_no_network(machine, nodes):
    job = job_of("learners.count=1024", "actors.count=2048", replay=table(60_000))
    plan = plan_on(job, config.load_fabric(machine), nodes)
    assert len(plan.all("owner")) == 1024 and np.ptp(plan.tables[0].capacities) <= 1
    assert "host → gpu" in forecast(plan).bottleneck
