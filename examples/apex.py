"""Ape-X on CartPole: actors give each step its first priority, and the learner corrects those it draws."""

import copy
import itertools

import gymnasium
import numpy as np
import torch
from torch import nn

import conduit_hpc as conduit


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))


@torch.no_grad()
def actor(plane: conduit.Plane) -> None:
    count, replay = plane.params["envs"], plane.table("replay")
    q, random, writer = network(), np.random.default_rng(plane.seed), replay.writer(num_envs=count)
    # Without autoreset, the observation that a step returns is always the one that it led to.
    envs = gymnasium.make_vec("CartPole-v1", count, "sync", vector_kwargs={"autoreset_mode": "Disabled"})
    # Every environment of the job explores at a rate of its own.
    epsilon = 0.4 ** np.linspace(1, 8, plane.size * count)[plane.rank :: plane.size]
    (obs, _), returns = envs.reset(seed=plane.seed), np.zeros(count)
    while plane.running:
        plane.pull_weights(q, min_version=1)
        values = q(torch.from_numpy(obs)).numpy()
        action = np.where(random.random(count) < epsilon, random.integers(2, size=count), values.argmax(1))
        next_obs, reward, terminated, truncated, _ = envs.step(action)

        # The rest of the window is still to come, so the one-step error stands in for its error.
        future = q(torch.from_numpy(next_obs)).numpy().max(1)
        error = reward + replay.view.gamma * ~terminated * future - values[np.arange(count), action]
        step = {"obs": obs, "action": action, "reward": reward}
        writer.add(step, terminated=terminated, truncated=truncated, final_obs=next_obs, priority=abs(error))

        obs, returns, done = next_obs, returns + reward, terminated | truncated
        if done.any():
            plane.log(episode_return=returns[done].mean())
            obs, _ = envs.reset(options={"reset_mask": done})
            returns[done] = 0


def learner(plane: conduit.Plane) -> None:
    torch.manual_seed(plane.seed)
    q, replay = network().to(plane.device), plane.table("replay")
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)
    plane.push_weights(q)
    for step, batch in enumerate(itertools.islice(replay, plane.params["updates"])):
        with torch.no_grad():
            best = q(batch["next_obs"]).argmax(1, keepdim=True)
            goal = batch["reward"] + batch["discount"] * target(batch["next_obs"]).gather(1, best)[:, 0]
        error = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - goal
        loss = (batch.weights * error.square()).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        replay.update_priorities(batch.ids, error.abs())

        if step % 20 == 0:
            plane.push_weights(q)
        if step % 100 == 0:
            target.load_state_dict(q.state_dict())
            plane.log(step=step, loss=loss, least_weight=batch.weights.min())
