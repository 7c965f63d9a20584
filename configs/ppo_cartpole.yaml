# PPO on CartPole, with the hyperparameters of RL Baselines3 Zoo.
seed: 0
actors: {count: 1, run: "conduit_hpc.agents.ppo:actor"}
learners: {count: 1, run: "conduit_hpc.agents.ppo:learner", device: cpu}  # too small a network for a GPU
tables:
  rollouts:
    env: &env {id: CartPole-v1}
    fields:  # Those of the env, less what PPO has no use for, and its own.
      {reward: null, next_obs: null, terminated: null, truncated: null,
       log_prob: {dtype: float32}, advantage: {dtype: float32}, value: {dtype: float32}}
    capacity: 256
    batch_size: 256
    sampler: {kind: epochs, n: 20}
params:
  env: *env
  steps: 100_000
  envs: 8
  lr: 1e-3
  anneal: true
  gamma: 0.98
  gae_lambda: 0.8
