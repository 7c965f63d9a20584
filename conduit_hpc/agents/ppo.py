"""Synchronous PPO for discrete and continuous actions, on any number of actors and learners.

The actors fill one generation of the table `rollouts` with each version of the weights.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn

import conduit_hpc as conduit
from conduit_hpc.agents.networks import Encoder, mlp, tensors
from conduit_hpc.agents.training import (
    Checkpoints,
    Optimizer,
    Scores,
    check_actions,
    count_so_far,
    read_params,
)


@dataclass(frozen=True)
class Settings:
    """The job file's `params`. Steps are counted over all actors."""

    env: dict[str, Any]  # the arguments of gymnasium.make
    steps: int
    envs: int = 8  # for each actor
    horizon: int = 0  # steps that advantages look ahead before rows are written, or 0 for the rollout
    hidden: list[int] = field(default_factory=lambda: [64, 64])
    lr: float = 3e-4
    clip: float = 0.2
    anneal: bool = False  # lr and clip, to zero
    gamma: float = 0.99
    gae_lambda: float = 0.95
    entropy_weight: float = 0.0
    value_weight: float = 0.5
    save_seconds: float = 900  # between checkpoints


class Agent(nn.Module):
    def __init__(self, observations: spaces.Space, actions: Any, hidden: list[int]) -> None:
        super().__init__()
        check_actions(actions, discrete=True, continuous=True)
        is_discrete = isinstance(actions, spaces.Discrete)
        outputs = int(actions.n) if is_discrete else actions.shape[0]
        self.encoder = Encoder(observations)
        self.policy, self.value = (mlp(self.encoder.size, hidden, size, nn.Tanh) for size in (outputs, 1))
        self.log_std = None if is_discrete else nn.Parameter(torch.zeros(outputs))
        gains = {self.policy[-1]: 0.01, self.value[-1]: 1.0}
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                nn.init.zeros_(layer.bias)

    def act(self, features: torch.Tensor) -> torch.Tensor:
        outputs = self.policy(features)
        if self.log_std is None:
            return (outputs - torch.empty_like(outputs).exponential_().log_()).argmax(1)  # the Gumbel trick
        return outputs + self.log_std.exp() * torch.randn_like(outputs)

    def judge(self, features: torch.Tensor, actions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The actions' log probabilities, the policy's entropy up to a constant, and the values."""
        outputs, values = self.policy(features), self.value(features)[:, 0]
        if self.log_std is None:
            logs = outputs.log_softmax(1)
            return logs.gather(1, actions[:, None])[:, 0], -(logs.exp() * logs).sum(1), values
        logs = -0.5 * ((actions - outputs) / self.log_std.exp()).square() - self.log_std
        return logs.sum(1), self.log_std.sum(), values


def stack(values: list[Any], join: Any = np.concatenate) -> Any:
    if isinstance(values[0], dict):
        return {key: stack([value[key] for value in values], join) for key in values[0]}
    return join(values)


@torch.inference_mode()
def actor(plane: conduit.Plane) -> None:
    settings, table = read_params(Settings, plane), plane.table("rollouts")
    length, rest = divmod(table.capacity, plane.size * settings.envs)
    if rest:
        raise ValueError(f"the capacity must be a multiple of the {plane.size * settings.envs} environments")
    makers = [lambda: gymnasium.make(**settings.env)] * settings.envs
    env = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.SAME_STEP)
    space = env.single_action_space
    agent = Agent(env.single_observation_space, space, settings.hidden).to(plane.device)
    torch.manual_seed(plane.seed)
    obs, _ = env.reset(seed=plane.seed)
    plane.pull_weights(agent, min_version=1)
    scores, returns, steps = (
        Scores(plane),
        np.zeros(settings.envs),
        count_so_far(plane, "steps") // plane.size,
    )

    def values_of(obs: Any) -> np.ndarray:
        return agent.value(agent.encoder(tensors(obs, plane.device)))[:, 0].cpu().numpy()

    def roll_out(length: int) -> None:
        nonlocal obs, returns, steps
        seen, features, actions = [], [], []
        rewards, goes_on = np.zeros((2, length, settings.envs), np.float32)
        for t in range(length):
            seen.append(obs)
            features.append(agent.encoder(tensors(obs, plane.device)))
            actions.append(agent.act(features[-1]))
            chosen = actions[-1].cpu().numpy()
            chosen = chosen.clip(space.low, space.high) if isinstance(space, spaces.Box) else chosen
            obs, rewards[t], terminated, truncated, info = env.step(chosen)
            goes_on[t], returns, steps = (
                ~(terminated | truncated),
                returns + rewards[t],
                steps + settings.envs,
            )
            for ended in np.flatnonzero(terminated | truncated):
                scores.add(returns[ended], steps * plane.size)
                returns[ended] = 0
                if not terminated[ended]:  # A time limit is no reason to expect less.
                    rewards[t, ended] += (
                        settings.gamma * values_of(stack([info["final_obs"][ended]], np.stack))[0]
                    )

        log_probs, _, judged = agent.judge(torch.cat(features), torch.cat(actions))
        values = np.vstack([judged.view(length, -1).cpu().numpy(), values_of(obs)])
        advantages = rewards + settings.gamma * goes_on * values[1:] - values[:-1]
        for t in reversed(range(length - 1)):
            advantages[t] += settings.gamma * settings.gae_lambda * goes_on[t] * advantages[t + 1]
        rows = {"obs": stack(seen), "action": torch.cat(actions), "log_prob": log_probs}
        table.extend(rows | {"advantage": advantages.ravel(), "value": (advantages + values[:-1]).ravel()})

    horizon = settings.horizon or length
    version = count_so_far(plane, "version")
    for _ in range(count_so_far(plane, "steps") // table.capacity, settings.steps // table.capacity):
        plane.pull_weights(agent, min_version=(version := version + 1))
        if not plane.running:
            break
        for start in range(0, length, horizon):
            roll_out(min(horizon, length - start))
    env.close()


def learner(plane: conduit.Plane) -> None:
    settings, table = read_params(Settings, plane), plane.table("rollouts")
    if table.capacity % (plane.size * (table.batch_size or 1)):
        raise ValueError("the capacity must be a multiple of the learners' batch sizes together")
    env = gymnasium.make(**settings.env)
    torch.manual_seed(plane.seed)
    agent = Agent(env.observation_space, env.action_space, settings.hidden).to(plane.device)
    optimizer = Optimizer(agent.parameters(), settings.lr, max_norm=0.5, eps=1e-5)
    checkpoints = Checkpoints(plane, settings.save_seconds, optimizer=optimizer)
    generations = settings.steps // table.capacity
    minibatches = getattr(table.sampler, "n", 1) * table.capacity // (plane.size * (table.batch_size or 1))

    for generation in range(count_so_far(plane, "steps") // table.capacity, generations):
        share = 1 - generation / generations if settings.anneal else 1
        optimizer.options["lr"], clip = share * settings.lr, share * settings.clip
        version, taken = plane.push_weights(agent), 0
        for batch in table:
            taken += 1
            log_probs, entropy, values = agent.judge(agent.encoder(batch["obs"]), batch["action"])
            spread, mean = torch.std_mean(batch["advantage"])
            advantages, ratios = (
                (batch["advantage"] - mean) / (spread + 1e-8),
                (log_probs - batch["log_prob"]).exp(),
            )
            gain = torch.min(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages).mean()
            loss = settings.value_weight * nn.functional.mse_loss(values, batch["value"]) - gain
            optimizer.step(
                loss - settings.entropy_weight * entropy.mean() if settings.entropy_weight else loss
            )
        # All learners find out in the same generation whether it has been cut short.
        if taken < minibatches:
            checkpoints.if_interrupted(version=version, steps=generation * table.capacity)
            break
        checkpoints.now_and_then(version=version, steps=(generation + 1) * table.capacity)

    if plane.rank == 0:
        torch.save(agent.state_dict(), plane.output / "agent.pt")
