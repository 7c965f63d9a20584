# SAC on Pendulum, with the hyperparameters of RL Baselines3 Zoo.
seed: 0
actors: {count: 1, run: "conduit_hpc.agents.sac:actor"}
learners: {count: 1, run: "conduit_hpc.agents.sac:learner", device: cpu}  # too small a network for a GPU
tables:
  replay:
    env: &env {id: Pendulum-v1}
    capacity: 1_000_000
    batch_size: 256
    view: {kind: transitions, gamma: 0.99}
    limiter: {kind: samples_per_insert, ratio: 256, min_size: 100, tolerance: 4096}  # an update a step
params:
  env: *env
  steps: 20_000
  lr: 1e-3
