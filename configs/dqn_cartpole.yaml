# The demo: double DQN on CartPole, until 20 episodes in a row average 400 of 500.
seed: 0
actors: {count: 1, run: "conduit_hpc.agents.dqn:actor"}
learners: {count: 1, run: "conduit_hpc.agents.dqn:learner", device: cpu}  # too small a network for a GPU
tables:
  replay:
    env: &env {id: CartPole-v1}
    capacity: 100_000
    batch_size: 128
    sampler: uniform  # or prioritized
    view: {kind: transitions, n_step: 3, gamma: 0.99}
    limiter: {kind: samples_per_insert, ratio: 64, min_size: 1000, tolerance: 4096}
params:
  env: *env
  steps: 60_000
  target_return: 400
  hidden: [128, 128]
  lr: 1e-3
  target_every: 100
  explore_steps: 8000
  final_epsilon: 0.02
