"""MPICH treats the machine as two nodes joined by TCP. Each has an actor, a learner and an owner."""

from job_data_path import WIDE, DataPath
from job_harness import TWO_NODES, mpiexec, need_mpich
from job_suite import on_ranks, table
from table.helpers import rows

STEPS, BATCH, MOST_PREFETCHED = 20, 8, 16


def row_bytes(width):
    return 8 + 4 * width + 4 + 3


class TestTwoNodes(DataPath):
    actors = learners = owners = 2

    def launcher(self):
        need_mpich()
        return mpiexec(), TWO_NODES

    def test_the_plan_has_two_nodes(self, job):
        assert "2 actors, 2 learners, 2 owners, 2 nodes" in job.text

    @on_ranks(table(1024), table(1024, width=WIDE))
    def test_balanced_shards_serve_their_own_learners(me, *tables):
        mine = range(8 * me.plane.rank, 8 * me.plane.rank + 8)
        for replay, width in zip(tables, (3, WIDE), strict=True):
            if not me.is_learner:
                replay.extend(rows(mine, width))
            me.settle(replay)
            assert set(me.numbers(replay, STEPS)) == set(mine if me.is_learner else ())

    def test_balanced_shards_cause_no_traffic(self, job):
        for n in range(2):
            test = "test_balanced_shards_serve_their_own_learners"
            assert self.traffic(job, test, "rows", n) == [8, 8]
            assert self.traffic(job, test, "rma_bytes", n) == [0, 0]

    @on_ranks(table(1024), table(1024, width=WIDE))
    def test_one_shard_serves_both_nodes(me, *tables):
        for replay, width in zip(tables, (3, WIDE), strict=True):
            me.fill(replay, range(8), width=width)
            assert set(me.numbers(replay, STEPS)) == set(range(8 * me.is_learner))

    def test_only_the_far_learners_rows_cross_and_each_once(self, job):
        for n, width in enumerate((3, WIDE)):
            assert self.traffic(job, "test_one_shard_serves_both_nodes", "rows", n) == [8, 0]
            near, far = self.traffic(job, "test_one_shard_serves_both_nodes", "rma_bytes", n)
            assert near == 0 and STEPS <= far / (BATCH * row_bytes(width)) <= STEPS + MOST_PREFETCHED

    def test_a_lone_writers_rows_are_dealt_to_both_nodes(self, job):
        test = "test_no_two_batches_share_a_random_stream"
        assert self.traffic(job, test, "rows") == [5000, 5000]
        assert self.traffic(job, test, "rma_bytes")[1] >= 5000 * row_bytes(3)
