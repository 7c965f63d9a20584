"""Q-learning in a torch simulator of 4,096 environments, whose tensors go into the table as they are."""

import torch
from torch import nn

import conduit_hpc as conduit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TIME_LIMIT = 50


class Pucks:
    """Pucks on a line, to be pushed to its middle. One that slides off an end terminates its episode."""

    def __init__(self, count: int) -> None:
        self.obs = self.start(count)  # position and speed
        self.age = torch.randint(TIME_LIMIT, (count,), device=DEVICE)  # so that they do not all end together

    def start(self, count: int) -> torch.Tensor:
        return torch.rand(count, 2, device=DEVICE) - 0.5

    def step(self, action: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Restarts the episodes that end, so it also returns what each step led to before that."""
        speed = self.obs[:, 1] + 0.2 * (action - 1)
        position = self.obs[:, 0] + 0.2 * speed
        final_obs, age = torch.stack([position, speed], 1), self.age + 1
        terminated, truncated = position.abs() > 1, age >= TIME_LIMIT
        done = terminated | truncated
        self.obs = torch.where(done[:, None], self.start(len(done)), final_obs)
        self.age = age * ~done
        return final_obs, 1 - position.abs(), terminated, truncated


def train(num_envs: int = 4096, steps: int = 500) -> list[float]:
    """Returns each step's mean reward, which is at most 1."""
    torch.manual_seed(0)
    # Capacity counts steps, so every environment needs room for many windows.
    view = conduit.Transitions(n_step=3, gamma=0.9)
    replay = conduit.Table(100 * num_envs, view=view, device=DEVICE, seed=0)
    env, writer, rewards = Pucks(num_envs), replay.writer(num_envs=num_envs), []
    q = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)).to(DEVICE)
    optimizer = torch.optim.Adam(q.parameters(), 3e-3)
    for step in range(1, steps + 1):
        with torch.no_grad():
            obs, explore = env.obs, torch.rand(num_envs, device=DEVICE) < max(0.05, 1 - step / 100)
            action = torch.where(explore, torch.randint(3, (num_envs,), device=DEVICE), q(obs).argmax(1))
        final_obs, reward, terminated, truncated = env.step(action)
        taken = {"obs": obs, "action": action, "reward": reward}
        writer.add(taken, terminated=terminated, truncated=truncated, final_obs=final_obs)
        rewards.append(reward.mean())
        if step <= view.n_step:  # no window need be whole yet
            continue

        batch = replay.sample(1024)
        with torch.no_grad():
            goal = batch["reward"] + batch["discount"] * q(batch["next_obs"]).amax(1)
        optimizer.zero_grad()
        nn.functional.huber_loss(q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0], goal).backward()
        optimizer.step()
        if step % 100 == 0:
            print(f"{replay.inserted:,} steps: mean reward {reward.mean():.3f}")
    return torch.stack(rewards).tolist()


if __name__ == "__main__":
    train()
