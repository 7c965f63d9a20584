"""Groups, row access, interrupts and forks, on one shard and on several nodes."""

from job_atomicity import Forks, Interrupts, Modes
from job_harness import TWO_NODES, mpiexec, need_mpich
from job_row_access import Groups, RowAccess


class TestOneShard(Groups, RowAccess, Interrupts, Modes, Forks):
    actors, learners, owners = 2, 1, 1


class TestShardsOnTwoNodes(Groups, RowAccess, Interrupts):
    actors = learners = owners = 2

    def settings(self):
        return {"schedule": {"prefetch": 3}}  # so that one learner can get ahead of the other

    def launcher(self):
        need_mpich()
        return mpiexec(), TWO_NODES
