"""RLlib's DQN, SAC and PPO. Steps go from env runners to owners to learners, and Ray carries only tickets."""

from typing import Any

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import conduit_hpc as conduit
from conduit_hpc.integrations.rllib import replay, rollouts
from conduit_hpc.serving import Address


def _path_for(config: Any) -> Any:
    """The module that serves the config. It refuses what that cannot honour."""
    replays = isinstance(config, DQNConfig | SACConfig)
    buffer = config.replay_buffer_config.get("type") if replays else None
    has_connectors = config._learner_connector or not config.add_default_connectors_to_learner_pipeline
    for is_wanted, what in [
        (not (replays or isinstance(config, PPOConfig)), f"{type(config).__name__}, only DQN, SAC and PPO"),
        (not config.enable_env_runner_and_connector_v2, "the old API stack"),
        (config.is_multi_agent, "multi-agent training"),
        (has_connectors, "custom learner connectors"),
        (config.model_config.get("use_lstm"), "recurrent modules"),
        (config.is_offline, "offline input"),
        (replays and buffer not in replay.BUFFERS, f"the replay buffer {buffer}"),
        (replays and not isinstance(config.n_step, int), "a random n_step"),
        (replays and config.store_buffer_in_checkpoints, "store_buffer_in_checkpoints"),
    ]:
        if is_wanted:
            raise ValueError(f"conduit_hpc does not support {what}")
    return replay if replays else rollouts


def job(config: Any) -> dict[str, Any]:
    """What `conduit.serve` needs for this config."""
    return {
        "seed": config.seed or 0,
        "output": "runs/rllib",
        "actors": {"count": config.num_env_runners + 1},
        "learners": {"count": max(config.num_learners, 1), "independent": True, "device": "cpu"},
        **_path_for(config).tables(config),
    }


class _Runner:
    config: Any
    module: Any
    hand_over: Any

    def sample(self, **options: Any) -> list[Any]:
        """Only training asks without saying for how much. Evaluation gets real episodes."""
        if self.module.is_stateful():
            raise ValueError("conduit_hpc does not support recurrent modules")
        is_evaluation = self.config.in_evaluation or options.keys() & {"num_timesteps", "num_episodes"}
        self.episodes_to_numpy = is_evaluation and self.config.episodes_to_numpy  # It is one copy more.
        chunks = super().sample(**options)  # type: ignore[misc]
        return chunks if is_evaluation else self.hand_over(chunks)


class _Algorithm:
    config: Any

    def setup(self, config: Any) -> None:
        path = _path_for(self.config)
        runner, learner = self.config.env_runner_cls or object, self.config.learner_class
        if not (issubclass(runner, path.Runner) and issubclass(learner, path.Learner)):
            raise ValueError("the env runner or learner class was set after enable(): call that last")
        self._owners = None if self.config.conduit_is_given else conduit.serve(job(self.config))
        if self._owners:
            vars(self.config)["conduit_address"] = self._owners  # past its being frozen
        super().setup(config)  # type: ignore[misc]

    def _create_local_replay_buffer_if_necessary(self, config: Any) -> replay.Buffer | None:
        return replay.Buffer(max(self.config.num_learners, 1)) if _path_for(self.config) is replay else None

    def cleanup(self) -> None:
        super().cleanup()  # type: ignore[misc]
        if self._owners:
            self._owners.close()


def _with(base: type, *parts: type) -> type:
    return base if issubclass(base, parts) else type(base.__name__, (*parts, base), {})


def enable(config: Any, address: Address | None = None) -> Any:
    """A copy of the config that uses the plane. Without an `address`, its algorithm starts the owners."""
    path, config = _path_for(config), config.copy(copy_frozen=False)
    config.algo_class = _with(config.algo_class, _Algorithm)
    runner = _with(config.env_runner_cls or SingleAgentEnvRunner, _Runner, path.Runner)
    config.env_runners(env_runner_cls=runner)
    config.learners(learner_class=_with(config.learner_class, path.Learner))
    config.conduit_address, config.conduit_is_given = address, address is not None
    return config
