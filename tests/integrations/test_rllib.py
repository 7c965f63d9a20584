import copy
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator, ShardEpisodesIterator
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

import conduit_hpc as conduit
from conduit_hpc.integrations import rllib
from conduit_hpc.integrations.rllib import replay
from conduit_hpc.integrations.rllib.minibatches import Minibatches

pytestmark = pytest.mark.usefixtures("cluster")


def small(kind=DQNConfig, env="CartPole-v1", **training):
    config = (
        kind().environment(env).debugging(seed=0).env_runners(num_env_runners=0, rollout_fragment_length=7)
    )
    config.training(train_batch_size_per_learner=32, num_steps_sampled_before_learning_starts=0, **training)
    return config.reporting(min_sample_timesteps_per_iteration=70, min_time_s_per_iteration=0)


@pytest.mark.parametrize(("kind", "env"), [(DQNConfig, "CartPole-v1"), (SACConfig, "Pendulum-v1")])
@pytest.mark.parametrize("n_step", [1, 3])
def test_the_learner_gets_the_same_columns_and_loss(kind, env, n_step):
    config = small(kind, env, n_step=n_step).environment(env_config={"max_episode_steps": 18})
    settings = rllib.job(config)["tables"]["replay"]
    view, sampler = conduit.Transitions(n_step, config.gamma), conduit.Prioritized(0.6, 0.4, 1e-12)
    table = conduit.Table(1000, fields=settings["fields"], view=view, sampler=sampler, seed=0)
    runner, episodes, stock = (
        SingleAgentEnvRunner(config=config.env_runners(episodes_to_numpy=False)),
        replay.Episodes(table),
        PrioritizedEpisodeReplayBuffer(1000, alpha=0.6),
    )
    for _ in range(30):
        episodes.write(chunks := runner.sample())
        stock.add([copy.deepcopy(chunk).to_numpy() for chunk in chunks])
    learner = config.build_learner(env=runner.env, spaces=runner.get_spaces())
    drawn = stock.sample(400, n_step=n_step, gamma=config.gamma, beta=0.4)
    want = learner._make_batch_if_necessary(TrainingData(episodes=drawn))["default_policy"]
    got = replay.columns_of(table.sample(20_000), view)["default_policy"]

    places = {tuple(obs): place for place, obs in enumerate(got["obs"].tolist())}
    pairs = [(row, places[obs]) for row, obs in enumerate(map(tuple, want["obs"].tolist())) if obs in places]
    theirs, ours = map(list, zip(*pairs, strict=True))
    assert len(pairs) > 380 and (kind is SACConfig or want["terminateds"].any())
    batches = [{name: batch[name][rows] for name in got} for batch, rows in [(want, theirs), (got, ours)]]
    torch.testing.assert_close(batches[1], batches[0])

    def loss(batch):
        torch.manual_seed(0)
        batch = {"default_policy": batch}
        return learner.compute_losses(fwd_out=learner.module.forward_train(batch), batch=batch)[
            "default_policy"
        ].item()

    assert loss(batches[1]) == pytest.approx(
        loss({name: want[name][theirs] for name in want if name != "infos"})
    )


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_ppos_learners_get_the_same_columns_and_loss(env):
    config = PPOConfig().environment(env, env_config={"max_episode_steps": 18}).debugging(seed=0)
    config.env_runners(episodes_to_numpy=False)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=2, rollout_fragment_length=25).learners(
        num_learners=0
    )
    with conduit.serve(rllib.job(config)) as address:
        enabled = rllib.enable(config, address)
        runners = [its.env_runner_cls or SingleAgentEnvRunner for its in (config, enabled)]
        stock, ours = (kind(config=its) for kind, its in zip(runners, (config, enabled), strict=True))
        learners = [its.build_learner(env=stock.env, spaces=stock.get_spaces()) for its in (config, enabled)]
        learners[1].set_state(learners[0].get_state(components=["rl_module"]))
        chunks = [chunk for _ in range(2) for chunk in ours.sample(num_timesteps=50)]
        tickets = ours.hand_over(chunks)
        enabled.num_learners = learners[1].config.__dict__["num_learners"] = (
            3  # No one learner may clear a row.
        )
        shards = zip(
            ShardEpisodesIterator([c.to_numpy() for c in chunks], 3),
            ShardEpisodesIterator(tickets, 3),
            strict=True,
        )
        for shard in shards:
            want, got = (
                dict(learner._make_batch_if_necessary(TrainingData(episodes=its))["default_policy"])
                for learner, its in zip(learners, shard, strict=True)
            )
            torch.testing.assert_close(got, want, rtol=0, atol=0)
            losses = [
                learner.compute_losses(
                    fwd_out=learner.module.forward_train({"default_policy": its}),
                    batch={"default_policy": its},
                )
                for learner, its in zip(learners, (want, got), strict=True)
            ]
            assert losses[0]["default_policy"].item() == losses[1]["default_policy"].item()


@pytest.mark.parametrize("shuffle", [False, True])
def test_wide_minibatches_are_rllibs_own_and_stay_the_learners(shuffle):
    def iterator():
        generator = torch.Generator().manual_seed(0)
        obs = {"a": torch.rand(70, 20_000, generator=generator), "b": (torch.arange(70), torch.ones(70, 2))}
        batch = MultiAgentBatch(
            {"default_policy": SampleBatch({"obs": obs, "rewards": torch.arange(70.0)})}, 70
        )
        np.random.seed(0)
        return MiniBatchCyclicIterator(
            batch, num_epochs=3, minibatch_size=16, shuffle_batch_per_epoch=shuffle
        )

    want, minibatches = [dict(its["default_policy"]) for its in iterator()], Minibatches()
    ours = minibatches.of(iterator())
    assert not isinstance(ours, MiniBatchCyclicIterator)
    torch.testing.assert_close([dict(its["default_policy"]) for its in ours], want, rtol=0, atol=0)
    for got, its in zip(minibatches.of(iterator()), want, strict=True):
        torch.testing.assert_close(dict(got["default_policy"]), its, rtol=0, atol=0)
        got["default_policy"]["obs"]["a"].zero_()


def test_ppo_learns_with_a_remote_learner_and_leaves_no_rows():
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .debugging(seed=0)
        .env_runners(num_env_runners=1)
        .learners(num_learners=1)
    )
    config.training(train_batch_size_per_learner=1000, num_epochs=4, lr=1e-3, vf_loss_coeff=0.01)
    algorithm = rllib.enable(config).build_algo()
    try:
        assert [algorithm.train() for _ in range(7)][-1]["env_runners"]["episode_return_mean"] > 45
        (rows,) = algorithm.env_runner_group.foreach_env_runner(
            lambda its: its._written[1], local_env_runner=False
        )
        with pytest.raises(KeyError):
            conduit.connect(algorithm.config.conduit_address, "actor").keyed("rollouts").get(rows, "obs 0")
    finally:
        algorithm.stop()


def steps_trained(result):
    return result["learners"]["default_policy"]["num_module_steps_trained_lifetime"]


def test_dqn_trains_evaluates_saves_and_is_restored(tmp_path):
    config = small(env="FrozenLake-v1", n_step=3).env_runners(
        env_to_module_connector=lambda *_, **__: FlattenObservations()
    )
    config.evaluation(evaluation_interval=1, evaluation_duration=2)
    algorithm = rllib.enable(config).build_algo()
    try:
        result = [algorithm.train() for _ in range(3)][-1]
        table = algorithm.learner_group._learner._replay
        table.flush()
        assert steps_trained(result) > 500 and result["evaluation"]["env_runners"]["num_episodes"] == 2
        assert 200 < len(table) <= result["env_runners"]["num_env_steps_sampled_lifetime"]
        assert len(set(table.sample().weights.tolist())) > 5
        algorithm.save(str(tmp_path))
    finally:
        algorithm.stop()
    with pytest.raises(ConnectionError):
        conduit.connect(algorithm.config.conduit_address)
    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        assert steps_trained(restored.train()) > steps_trained(result)
    finally:
        restored.stop()


def test_sac_trains_with_remote_learners_a_given_address_and_a_runner_that_is_killed():
    config = small(SACConfig, "Pendulum-v1").env_runners(num_env_runners=1).learners(num_learners=2)
    config.fault_tolerance(restart_failed_env_runners=True, delay_between_env_runner_restarts_s=0)
    with conduit.serve(rllib.job(config)) as address:
        algorithm, table = (
            rllib.enable(config, address).build_algo(),
            conduit.connect(address, "actor").table("replay"),
        )
        try:
            first = algorithm.train()
            (pid,) = algorithm.env_runner_group.foreach_env_runner(
                lambda _: os.getpid(), local_env_runner=False
            )
            os.kill(pid, 9)
            before = len(table)
            last = [algorithm.train() for _ in range(2)][-1]
            assert len(table) >= before + 70 and steps_trained(last) > steps_trained(first) > 0
            assert np.isfinite(last["learners"]["default_policy"]["total_loss"])
        finally:
            algorithm.stop()


@pytest.mark.parametrize(
    ("config", "what"),
    [
        (IMPALAConfig, "IMPALAConfig"),
        (lambda: small().multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda *_: "a"), "multi-agent"),
        (lambda: small().learners(learner_connector=lambda *_: []), "custom learner connectors"),
        (lambda: small().rl_module(model_config={"use_lstm": True}), "recurrent"),
        (lambda: small(n_step=(1, 3)), "random n_step"),
        (lambda: small(store_buffer_in_checkpoints=True), "store_buffer_in_checkpoints"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, what):
    with pytest.raises(ValueError, match=what):
        rllib.enable(config())


def test_a_runner_class_that_is_set_after_enable_is_refused():
    with pytest.raises(ValueError, match="call that last"):
        rllib.enable(small()).env_runners(env_runner_cls=SingleAgentEnvRunner).build_algo()


def test_the_guides_example_runs():
    guide = (Path(__file__).parent.parent.parent / "docs" / "frameworks.md").read_text()
    exec(re.search(r"```python\n# with_rllib.py\n(.*?)```", guide, re.DOTALL)[1], names := {})
    assert steps_trained(names["result"]) > 0
