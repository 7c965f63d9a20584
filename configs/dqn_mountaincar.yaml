# DQN on MountainCar, with the hyperparameters of RL Baselines3 Zoo.
seed: 0
actors: {count: 1, run: "conduit_hpc.agents.dqn:actor"}
learners: {count: 1, run: "conduit_hpc.agents.dqn:learner", device: cpu}  # too small a network for a GPU
tables:
  replay:
    env: &env {id: MountainCar-v0}
    capacity: 10_000
    batch_size: 128
    view: {kind: transitions, gamma: 0.98}
    limiter: {kind: samples_per_insert, ratio: 64, min_size: 1000, tolerance: 4096}  # an update every 2 steps
params:
  env: *env
  steps: 120_000
  hidden: [256, 256]
  double: false
  lr: 4e-3
  target_every: 300
  explore_steps: 24_000
  final_epsilon: 0.07
