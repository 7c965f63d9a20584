from job_data_path import DataPath
from job_episodes import Independent
from job_suite import apart


class TestOneOwner(DataPath):
    actors, learners, owners = 2, 1, 1


class TestTwoOwnersAndNoActors(DataPath):
    actors, learners, owners, prefetch = 0, 2, 2, 1

    def settings(self):
        return {"schedule": {"prefetch": 1}}


class TestMoreOwnersThanActorsAndNoOverlap(DataPath):
    actors, learners, owners, prefetch = 1, 2, 3, 0

    def settings(self):
        return {"schedule": {"overlap": False}}


class TestUnequalShardsInTwoTiersAndTwoSidedTransfers(DataPath):
    """The first owner, which the actor writes to, holds nothing. Without a GPU, both tiers are the host's."""

    actors, learners, owners = 1, 1, 3

    def settings(self):
        deep = {"prefetch": 5, "steps": 5, "segment": 1000}
        return {
            "every_table": {"split": [[0, 0], [2, 1], [1, 1]]},
            "placement": {"path": "two_sided"},
            "schedule": deep,
        }

    @apart
    def test_a_lone_endless_episode_fills_every_shard(self, job):
        none, more, fewer = self.traffic(
            job, "test_random_episodes_agree_with_the_model_across_shards", "rows", 4
        )
        assert none == 0 and 1.2 < more / fewer < 1.9 and "two-sided" in job.text


class TestIndependentLearners(Independent):
    actors, learners, owners = 1, 2, 3
