"""Double DQN, on any number of actors and learners.

The table `replay` decides the rest: n-step returns and frame stacks by its view, priorities by its
sampler, and the updates for each step by its limiter.
"""

import copy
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
    lr: float = 1e-3
    target_every: int = 100  # updates between copies to the target network
    push_every: int = 16  # updates between versions of the weights
    save_seconds: float = 900  # between checkpoints
    pull_every: int = 16  # an actor's steps between looks for a new version
    explore_steps: int = 10_000  # Epsilon falls from 1 to final_epsilon over these.
    final_epsilon: float = 0.05
    double: bool = True  # whether the trained network, and not the target, picks the next action
    clip_rewards: bool = False


def stacked(env: gymnasium.Env, replay: Any) -> gymnasium.Env:
    frames = replay.view.frame_stack
    return wrappers.FrameStackObservation(env, frames) if frames > 1 else env


def q_network(env: Any, settings: Settings) -> nn.Module:
    check_actions(env.action_space, discrete=True)
    encoder = Encoder(env.observation_space)
    return nn.Sequential(encoder, mlp(encoder.size, settings.hidden, int(env.action_space.n)))


@torch.inference_mode()
def actor(plane: conduit.Plane) -> None:
    settings, replay = read_params(Settings, plane), plane.table("replay")
    env: Any = wrappers.RecordEpisodeStatistics(gymnasium.make(**settings.env))
    env = wrappers.ClipReward(env, -1, 1) if settings.clip_rewards else env
    env = stacked(conduit.Record(env, replay), replay)  # so that the table gets single frames
    q, random = q_network(env, settings).to(plane.device), np.random.default_rng(plane.seed)

    def act(obs: Any, steps: int) -> int:
        epsilon = 1 - (1 - settings.final_epsilon) * min(steps / settings.explore_steps, 1)
        if random.random() < epsilon:
            return int(random.integers(env.action_space.n))
        return int(q(tensors(obs, plane.device, batched=False)).argmax())

    explore(plane, env, q, settings, act)


def learner(plane: conduit.Plane) -> None:
    settings, replay = read_params(Settings, plane), plane.table("replay")
    check_paced(replay)
    torch.manual_seed(plane.seed)
    q = q_network(stacked(gymnasium.make(**settings.env), replay), settings).to(plane.device)
    optimizer = Optimizer(q.parameters(), settings.lr, max_norm=10)
    target = copy.deepcopy(q)
    target_vector = flatten(target.parameters())
    is_prioritized = isinstance(replay.sampler, conduit.Prioritized)
    checkpoints = Checkpoints(plane, settings.save_seconds, optimizer=optimizer, target=target_vector)
    update = count_so_far(plane, "updates")
    plane.push_weights(q)

    for batch in replay:  # until the actors have returned
        update += 1
        with torch.no_grad():
            next_values = target(batch["next_obs"])
            next_actions = (q(batch["next_obs"]) if settings.double else next_values).argmax(1, keepdim=True)
            goals = batch["reward"] + batch["discount"] * next_values.gather(1, next_actions)[:, 0]
        values = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        losses = nn.functional.huber_loss(values, goals, reduction="none")
        optimizer.step((losses * batch.weights if is_prioritized else losses).mean())
        if is_prioritized:
            replay.update_priorities(batch.ids, (values.detach() - goals).abs())
        if update % settings.target_every == 0:
            target_vector.copy_(optimizer.vector)
        if update % settings.push_every == 0:
            plane.push_weights(q)
        if update % 256 == 0:
            checkpoints.now_and_then(updates=update, steps=replay.inserted)

    checkpoints.if_interrupted(updates=update, steps=replay.inserted)
    if plane.rank == 0:
        torch.save(q.state_dict(), plane.output / "q_network.pt")
