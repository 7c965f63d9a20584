"""Soft actor-critic with a learned temperature, on any number of actors and learners."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers
from torch import nn

import conduit_hpc as conduit
from conduit_hpc.agents.networks import Encoder, mlp, tensors
from conduit_hpc.agents.training import (
    Checkpoints,
    Optimizer,
    check_actions,
    check_paced,
    count_so_far,
    explore,
    flatten,
    read_params,
)


@dataclass(frozen=True)
class Settings:
    """The job file's `params`. Steps are counted over all actors."""

    env: dict[str, Any]  # the arguments of gymnasium.make
    steps: int
    target_return: float = float("inf")  # An actor stops early once its last 20 episodes average this.
    hidden: list[int] = field(default_factory=lambda: [256, 256])
    lr: float = 3e-4
    tau: float = 0.005  # the share of the critics that each update moves into their targets
    random_steps: int = 100
    push_every: int = 4  # updates between versions of the weights
    save_seconds: float = 900  # between checkpoints
    pull_every: int = 4  # an actor's steps between looks for a new version


class Policy(nn.Module):
    """A Gaussian, squashed into actions from -1 to 1."""

    def __init__(self, env: Any, hidden: list[int]) -> None:
        super().__init__()
        check_actions(env.action_space, continuous=True)
        encoder = Encoder(env.observation_space)
        self.net = nn.Sequential(encoder, mlp(encoder.size, hidden, 2 * env.action_space.shape[0]))

    def forward(self, obs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Actions and their log probabilities."""
        mean, log_std = self.net(obs).chunk(2, 1)
        log_std, noise = log_std.clamp(-20, 2), torch.randn_like(mean)
        actions = torch.tanh(mean + log_std.exp() * noise)
        density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        return actions, (density - torch.log(1 + 1e-6 - actions.square())).sum(1)


class Critics(nn.Module):
    def __init__(self, env: Any, hidden: list[int]) -> None:
        super().__init__()
        self.encoder = Encoder(env.observation_space)
        self.pair = nn.ModuleList(
            mlp(self.encoder.size + env.action_space.shape[0], hidden, 1) for _ in range(2)
        )

    def forward(self, obs: Any, actions: torch.Tensor) -> torch.Tensor:
        inputs = torch.cat([self.encoder(obs), actions], 1)
        return torch.cat([critic(inputs) for critic in self.pair], 1)


@torch.inference_mode()
def actor(plane: conduit.Plane) -> None:
    settings = read_params(Settings, plane)
    env: Any = gymnasium.make(**settings.env)
    policy = Policy(env, settings.hidden).to(plane.device)
    env = wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    env = conduit.Record(wrappers.RecordEpisodeStatistics(env), plane.table("replay"))
    env.action_space.seed(plane.seed)
    torch.manual_seed(plane.seed)

    def act(obs: Any, steps: int) -> np.ndarray:
        if steps <= settings.random_steps:
            return env.action_space.sample()
        return policy(tensors(obs, plane.device, batched=False))[0][0].cpu().numpy()

    explore(plane, env, policy, settings, act)


def learner(plane: conduit.Plane) -> None:
    settings, replay = read_params(Settings, plane), plane.table("replay")
    check_paced(replay)
    env: Any = gymnasium.make(**settings.env)
    torch.manual_seed(plane.seed)
    policy, critics = (kind(env, settings.hidden).to(plane.device) for kind in (Policy, Critics))
    log_temperature = nn.Parameter(torch.zeros(1, device=plane.device))
    policy_optimizer = Optimizer([*policy.parameters(), log_temperature], settings.lr)
    critic_optimizer = Optimizer(critics.parameters(), settings.lr)
    targets = copy.deepcopy(critics)
    target_vector, target_entropy = flatten(targets.parameters()), -env.action_space.shape[0]
    parts: Any = {"policy": policy_optimizer, "critics": critic_optimizer, "targets": target_vector}
    checkpoints, update = Checkpoints(plane, settings.save_seconds, **parts), count_so_far(plane, "updates")
    plane.push_weights(policy)

    for batch in replay:  # until the actors have returned
        update += 1
        with torch.no_grad():
            temperature = log_temperature.exp()
            next_actions, next_log_probs = policy(batch["next_obs"])
            next_values = targets(batch["next_obs"], next_actions).amin(1) - temperature * next_log_probs
            goals = batch["reward"] + batch["discount"] * next_values
        errors = critics(batch["obs"], batch["action"].float()) - goals[:, None]
        critic_optimizer.step((batch.weights * errors.square().mean(1)).mean())
        if isinstance(replay.sampler, conduit.Prioritized):
            replay.update_priorities(batch.ids, errors.detach().abs().mean(1))

        actions, log_probs = policy(batch["obs"])
        policy_loss = temperature * log_probs - critics(batch["obs"], actions).amin(1)
        temperature_loss = -log_temperature * (log_probs.detach() + target_entropy)
        policy_optimizer.step((policy_loss + temperature_loss).mean())

        target_vector.lerp_(critic_optimizer.vector, settings.tau)
        if update % settings.push_every == 0:
            plane.push_weights(policy)
        if update % 256 == 0:
            checkpoints.now_and_then(updates=update, steps=replay.inserted)

    checkpoints.if_interrupted(updates=update, steps=replay.inserted)
    if plane.rank == 0:
        torch.save(policy.state_dict(), plane.output / "policy.pt")
