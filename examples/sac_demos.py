"""SAC on Pendulum, with half of each batch from demonstrations and half from its own steps."""

import copy
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import conduit_hpc as conduit

VIEW, ENTROPY = conduit.Transitions(n_step=3, gamma=0.98), 0.1


def demonstrate(path: Path, episodes: int) -> None:
    """Saves the steps of a controller that pumps energy into the pendulum, and catches it at the top."""
    table = conduit.Table(200 * episodes, view=VIEW)
    env = conduit.Record(gymnasium.make("Pendulum-v1"), table)
    for episode in range(episodes):
        (obs, _), truncated = env.reset(seed=episode), False
        while not truncated:
            cos, sin, speed = obs
            torque = -10 * sin - 2 * speed if cos > 0.9 else speed * (15 - 15 * cos - speed**2 / 2)
            obs, _, _, truncated, _ = env.step(np.clip([torque], -2, 2))
    path.parent.mkdir(parents=True, exist_ok=True)
    table.save(path)


def network(size: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(size, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def act(policy: nn.Module, obs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    mean, log_std = policy(obs).chunk(2, -1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    squashed = (noise := normal.rsample()).tanh()
    return 2 * squashed, (normal.log_prob(noise) - (1 - squashed.square() + 1e-6).log())[..., 0]


def values(critics: nn.ModuleList, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    return torch.stack([critic(torch.cat([obs, action], 1))[:, 0] for critic in critics])


def train(path: Path, episodes: int = 20) -> list[float]:
    torch.manual_seed(0)
    demos = conduit.Table(100_000, view=VIEW, load=path, seed=0)  # a Minari or D4RL file loads the same way
    online = conduit.Table(100_000, view=VIEW, seed=0)
    env = conduit.Record(gymnasium.make("Pendulum-v1"), online)
    policy, critics = network(3, 2), nn.ModuleList([network(4, 1), network(4, 1)])
    targets, returns = copy.deepcopy(critics), []
    optimizer = torch.optim.Adam([*policy.parameters(), *critics.parameters()], 3e-3)
    for episode in range(episodes):
        (obs, _), truncated, total = env.reset(seed=1000 + episode), False, 0.0
        while not truncated:
            obs, reward, _, truncated, _ = env.step(act(policy, torch.from_numpy(obs))[0].detach().numpy())
            total += float(reward)

            # Until the agent has steps of its own, both halves are demonstrations.
            first, second = demos.sample(64), (online if len(online) >= 64 else demos).sample(64)
            batch = {name: torch.cat([first[name], second[name]]) for name in first}
            with torch.no_grad():
                action, log_prob = act(policy, batch["next_obs"])
                future = values(targets, batch["next_obs"], action).amin(0) - ENTROPY * log_prob
                goal = batch["reward"] + batch["discount"] * future
            error = values(critics, batch["obs"], batch["action"]) - goal
            action, log_prob = act(policy, batch["obs"])
            gain = values(critics, batch["obs"], action).amin(0) - ENTROPY * log_prob
            optimizer.zero_grad()
            error.square().mean().backward()
            (-gain.mean()).backward(inputs=list(policy.parameters()))
            optimizer.step()
            for old, new in zip(targets.parameters(), critics.parameters(), strict=True):
                old.data.lerp_(new.data, 0.02)
        returns.append(total)
        print(f"episode {episode + 1}: return {total:.0f}")
    return returns


if __name__ == "__main__":
    demonstrate(Path("runs/pendulum_demos.h5"), episodes=20)
    train(Path("runs/pendulum_demos.h5"))
