"""Trains one of Stable-Baselines3's agents with a job file's settings, and writes its episodes as JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env


class Episodes(BaseCallback):
    def _on_training_start(self) -> None:
        self.start, self.episodes = time.time(), []

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.episodes.append((self.num_timesteps, time.time() - self.start, info["episode"]["r"]))
        return True


def make(agent: str, table: dict[str, Any], params: dict[str, Any], seed: int) -> Any:
    env = make_vec_env(params["env"]["id"], params.get("envs", 1), seed)
    common = {
        "policy": "MlpPolicy",
        "env": env,
        "seed": seed,
        "device": "cpu",
        "batch_size": table["batch_size"],
    }
    if agent == "ppo":
        return PPO(
            **common,
            n_steps=table["capacity"] // params["envs"],
            n_epochs=table["sampler"]["n"],
            learning_rate=lambda left: left * params["lr"],
            clip_range=lambda left: left * 0.2,
            gamma=params["gamma"],
            gae_lambda=params["gae_lambda"],
        )
    common |= {
        "learning_rate": params["lr"],
        "gamma": table["view"]["gamma"],
        "buffer_size": table["capacity"],
    }
    common |= {"learning_starts": table["limiter"]["min_size"]}
    if agent == "sac":
        return SAC(**common)
    steps_an_update = round(table["batch_size"] / table["limiter"]["ratio"])
    return DQN(
        **common,
        train_freq=8 * steps_an_update,
        gradient_steps=8,
        target_update_interval=params["target_every"] * steps_an_update,
        exploration_fraction=params["explore_steps"] / params["steps"],
        exploration_final_eps=params["final_epsilon"],
        policy_kwargs={"net_arch": params["hidden"]},
    )


if __name__ == "__main__":
    agent, table, params, seed, threads, path = json.loads(sys.argv[1])
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # as our agents do
    make(agent, table, params, seed).learn(params["steps"], callback := Episodes())
    Path(path).write_text(json.dumps(callback.episodes))
