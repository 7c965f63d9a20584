"""Synchronous PPO on CartPole: the actors fill a generation, and data-parallel learners share its epochs."""

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import conduit_hpc as conduit

GAMMA, LAMBDA, CLIP = 0.98, 0.9, 0.2


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
        self.value = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.policy(obs), self.value(obs)[:, 0]


@torch.no_grad()
def actor(plane: conduit.Plane) -> None:
    torch.manual_seed(plane.seed)
    agent, count, rollouts = Agent(), plane.params["envs"], plane.table("rollouts")
    horizon, rest = divmod(rollouts.capacity, plane.size * count)
    if rest:
        raise ValueError(f"{plane.size * count} environments cannot share {rollouts.capacity} rows evenly")
    # Without autoreset, the observation that a step returns is always the one that it led to.
    envs = gymnasium.make_vec("CartPole-v1", count, "sync", vector_kwargs={"autoreset_mode": "Disabled"})
    (obs, _), returns, version = envs.reset(seed=plane.seed), np.zeros(count), 0
    while plane.running:
        version = plane.pull_weights(agent, min_version=version + 1)  # older rows would be dropped as stale
        steps, ends = [], []
        for _ in range(horizon):
            logits, value = agent(seen := torch.from_numpy(obs))
            action = (policy := Categorical(logits=logits)).sample()
            obs, reward, terminated, truncated, _ = envs.step(action.numpy())
            goal = torch.from_numpy(reward + GAMMA * ~terminated * agent(torch.from_numpy(obs))[1].numpy())
            step = {"obs": seen, "action": action, "log_prob": policy.log_prob(action), "value": value}
            steps.append({**step, "advantage": goal - value})
            ends.append(done := terminated | truncated)
            returns += reward
            if done.any():
                plane.log(episode_return=returns[done].mean())
                obs, _ = envs.reset(options={"reset_mask": done})
                returns[done] = 0

        for t in reversed(range(horizon - 1)):
            steps[t]["advantage"] += GAMMA * LAMBDA * torch.from_numpy(~ends[t]) * steps[t + 1]["advantage"]
        rows = {name: torch.cat([step[name] for step in steps]) for name in steps[0]}
        rows["goal"] = rows.pop("value") + rows["advantage"]
        rollouts.extend(rows)


def learner(plane: conduit.Plane) -> None:
    torch.manual_seed(plane.seed)
    agent, rollouts = Agent().to(plane.device), plane.table("rollouts")
    # The plane shares out the rows, and torch averages the gradients. One learner has no process group.
    parallel = nn.parallel.DistributedDataParallel(agent) if plane.size > 1 else agent
    optimizer = torch.optim.Adam(agent.parameters(), 5e-3)
    for _ in range(plane.params["generations"]):
        version, rows = plane.push_weights(agent), 0
        for batch in rollouts:  # every epoch of one generation
            logits, value = parallel(batch["obs"])
            ratio = (Categorical(logits=logits).log_prob(batch["action"]) - batch["log_prob"]).exp()
            advantage = batch["advantage"] - batch["advantage"].mean()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            optimizer.zero_grad()
            ((value - batch["goal"]).square() - gain).mean().backward()
            optimizer.step()
            rows += len(batch.ids)
        if not rows:  # The job is stopping, which all learners find out together.
            break
        plane.log(version=version, rows=rows, norm=nn.utils.parameters_to_vector(agent.parameters()).norm())
