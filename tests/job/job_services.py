"""What the plane offers besides tables, on every layout of ranks."""

import json
import math

import numpy as np
import pytest
import torch
import torch.distributed as distributed
from job_suite import PATIENCE, Suite, on_ranks, table
from table.helpers import assert_same_bits, rows


def network(me, seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).to(me.plane.device)


def push(me, weights):
    """Every client gets the version's number."""
    me.share()
    (version,) = set(me.among_learners(me.is_learner and me.plane.push_weights(weights)))
    return version


def pull(me, target, version):
    assert me.plane.pull_weights(target, min_version=version, timeout=PATIENCE) == version
    return target


def assert_same_weights(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert_same_bits(got[name], want[name])


class Weights(Suite):
    @on_ranks()
    def test_the_first_learners_module_reaches_every_client_as_it_was_pushed(me):
        source, want = network(me, me.plane.rank), network(me, 0).state_dict()
        version = push(me, source)
        torch.nn.init.zeros_(source[0].weight)
        target = network(me, 99)
        for _ in range(2):
            assert_same_weights(pull(me, target, version).state_dict(), want)
            torch.nn.init.zeros_(target[0].weight)

    @on_ranks()
    def test_mappings_of_any_size_fill_an_empty_dict(me):
        for size in (3, 2_000_000, 5):
            want = {
                "strided": torch.arange(2.0 * size).view(2, size).T,
                "scalar": torch.tensor(size),
                "empty": torch.empty(0, 3),
                "half": torch.arange(3, dtype=torch.bfloat16),
                "mask": torch.tensor([True, False, True]),
            }
            version = push(me, {name: tensor.to(me.plane.device) for name, tensor in want.items()})
            pull(me, {}, version)["scalar"].zero_()
            assert_same_weights(pull(me, {}, version), want)

    @on_ranks()
    def test_a_data_parallel_module_loads_into_a_plain_one(me):
        source = network(me, me.plane.rank)
        if me.is_learner and me.plane.size > 1:
            source = torch.nn.parallel.DistributedDataParallel(source)
        target = pull(me, network(me, 99), push(me, source))
        assert_same_weights(target.state_dict(), network(me, 0).state_dict())

    @on_ranks()
    def test_weights_that_do_not_match_are_refused_by_name_and_none_is_loaded(me):
        version = push(me, {"first": torch.ones(2), "odd": torch.ones(3)})
        wrong = [{}, {"odd": torch.zeros(1, 3)}, {"odd": torch.zeros(3, dtype=torch.int64)}]
        for rest in [*wrong, {"odd": torch.zeros(3), "odder": torch.zeros(1)}]:
            target = {"first": torch.zeros(2), **rest}
            with pytest.raises(ValueError, match="'odd"):
                pull(me, target, version)
            assert not target["first"].any()
        with pytest.raises(TypeError, match="'odd'" if me.is_learner else "only learners"):
            me.plane.push_weights({"odd": object()})
        assert push(me, {"first": torch.ones(2)}) == version + 1

    @on_ranks()
    def test_a_pull_waits_for_its_version_and_never_mixes_two(me):
        start = push(me, {"a": torch.zeros(100_000), "b": torch.zeros(100_000)})
        target, version = pull(me, {}, start), start
        with pytest.raises(TimeoutError, match=f"version {start + 1}"):
            me.plane.pull_weights(target, min_version=start + 1, timeout=0.05)
        me.share()
        for step in range(1, 1 + 50 * me.is_learner):
            me.plane.push_weights({name: torch.full([100_000], float(step)) for name in "ab"})
        while version < start + 50:
            older, version = version, me.plane.pull_weights(target, min_version=version + 1, timeout=PATIENCE)
            assert version > older and all((tensor == version - start).all() for tensor in target.values())

    @on_ranks(table(4, batch_size=64))
    def test_rows_carry_their_writers_last_pull(me, replay):
        weights = {"w": torch.ones(1)}
        first = push(me, weights)
        pull(me, {}, first)
        me.fill(replay, [0])
        push(me, weights)
        me.fill(replay, [1])  # A learner's push counts as a pull.
        pull(me, {}, first + 1)
        me.fill(replay, [2])
        if me.is_first:
            replay.add(rows(3), version=7777)
        me.settle(replay)
        unpulled = first if me.suite.actors else first + 1
        assert me.labels(replay, 4, "versions") == {0: first, 1: unpulled, 2: first + 1, 3: 7777}


class Names(Suite):
    @on_ranks(table(9, batch_size=5))
    def test_a_client_knows_its_role_and_its_settings(me, replay):
        plane, size = me.plane, me.suite.learners if me.is_learner else me.suite.actors
        assert plane.size == size
        assert plane.comm.allgather((plane.role, plane.rank)) == [(plane.role, n) for n in range(size)]
        assert len(set(me.share(plane.seed))) == len(me.everyone) and 0 <= plane.seed < 2**32
        assert plane.running and plane.params["rate"] == 3e-4 and plane.output.is_absolute()
        settings = me.suite.settings().get(f"{plane.role}s_with", {})
        assert plane.device.type == settings.get("device", plane.params["device"] if me.is_learner else "cpu")
        assert (replay.capacity, replay.batch_size, len(replay)) == (9, 5, 0)
        with pytest.raises(ValueError, match="no table 'absent'"):
            plane.table("absent")

    @on_ranks()
    def test_torch_distributed_joins_the_learners_and_nobody_else(me):
        assert distributed.is_initialized() == (me.is_learner and me.plane.size > 1)
        if distributed.is_initialized():
            total = torch.ones(1, device=me.plane.device)
            distributed.all_reduce(total)
            assert (distributed.get_rank(), total.item()) == (me.plane.rank, me.suite.learners)

    @on_ranks()
    def test_log_takes_single_numbers(me):
        for step in range(200):
            me.plane.log(step=np.int64(step), loss=torch.tensor(0.5, device=me.plane.device), gap=math.nan)
        for bad in (torch.ones(2), None, "high"):
            with pytest.raises(TypeError, match="loss"):
                me.plane.log(loss=bad)

    def test_every_log_reaches_the_metrics_file_in_order_and_the_progress_line(self, job):
        entries = [json.loads(line) for line in (job.output / "metrics.jsonl").read_text().splitlines()]
        for client in self.clients():
            logged = [entry["scalars"] for entry in entries if entry["source"].replace(" ", "") == client]
            assert logged == [{"step": step, "loss": 0.5, "gap": None} for step in range(200)]
        assert "step 199 | loss 0.5" in job.text
