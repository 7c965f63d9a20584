"""Recurrent Q-learning on prioritized sequences, each of which starts from the state that the actor had."""

import torch
from torch import nn

import conduit_hpc as conduit

ENVS, HIDDEN, GAMMA = 32, 32, 0.9


class Recall:
    """Episodes of 2 to 10 steps. The first shows a side, and the last pays 1 for naming it, or else -1."""

    def __init__(self) -> None:
        self.side, self.age, self.length = torch.zeros(3, ENVS, dtype=torch.int64)
        self.restart(torch.ones(ENVS, dtype=torch.bool))

    def restart(self, done: torch.Tensor) -> None:
        self.side = torch.where(done, torch.randint(2, (ENVS,)), self.side)
        self.length = torch.where(done, torch.randint(2, 11, (ENVS,)), self.length)
        self.age = torch.where(done, 1, self.age + 1)

    def observe(self) -> torch.Tensor:
        return torch.stack([(self.age == 1) * (2.0 * self.side - 1), self.age == self.length], 1)

    def step(self, action: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        done = self.age == self.length
        reward = done * torch.where(action == self.side, 1.0, -1.0)
        self.restart(done)
        return reward, done


def train(steps: int = 400) -> list[float]:
    """Returns the share of right answers in each hundred steps. Without a memory it is a half."""
    torch.manual_seed(0)
    view = conduit.Sequences(6, stride=3)
    replay = conduit.Table(10_000, sampler=conduit.Prioritized(), view=view, seed=0)
    env, writer = Recall(), replay.writer(num_envs=ENVS)
    memory, head = nn.GRU(2, HIDDEN, batch_first=True), nn.Linear(HIDDEN, 2)
    optimizer = torch.optim.Adam([*memory.parameters(), *head.parameters()], 5e-3)
    state, answers, shares = torch.zeros(ENVS, HIDDEN), [], []
    for step in range(1, steps + 1):
        with torch.no_grad():
            obs = env.observe()
            after = memory(obs[:, None], state[None])[1][0]
            action = torch.where(torch.rand(ENVS) < 0.05, torch.randint(2, (ENVS,)), head(after).argmax(1))
        reward, done = env.step(action)
        writer.add({"obs": obs, "action": action, "reward": reward, "state": state}, terminated=done)
        state = after * ~done[:, None]
        answers += (reward[done] > 0).tolist()
        if step <= view.length:  # no window need be whole yet
            continue

        batch = replay.sample(64)  # [64, 6], and `obs` has the one more that the last step led to
        q = head(memory(batch["obs"], batch["state"][None, :, 0].contiguous())[0])
        goal = batch["reward"] + GAMMA * ~batch["terminated"] * q[:, 1:].amax(2).detach()
        error = (q[:, :-1].gather(2, batch["action"][..., None])[..., 0] - goal) * batch["mask"]
        optimizer.zero_grad()
        ((batch.weights[:, None] * error.square()).sum() / batch["mask"].sum()).backward()
        optimizer.step()
        replay.update_priorities(batch.ids, error.abs().amax(1))  # one for each window

        if step % 100 == 0:
            shares.append(sum(answers) / len(answers))
            answers.clear()
            print(f"step {step}: {shares[-1]:.0%} right")
    return shares


if __name__ == "__main__":
    train()
