# Prioritized 3-step double DQN on Atari. It needs the extra `atari`, and 7.2 GB for the table.
seed: 0
actors: {count: 1, run: "conduit_hpc.agents.dqn:actor"}
learners: {count: 1, run: "conduit_hpc.agents.dqn:learner"}
tables:
  replay:
    env: &env {id: "conduit_hpc.agents.envs:Atari-v0", game: Pong}
    capacity: 1_000_000
    batch_size: 32
    sampler: {kind: prioritized, alpha: 0.5, beta: 0.4}
    view: {kind: transitions, n_step: 3, gamma: 0.99, frame_stack: 4}
    limiter: {kind: samples_per_insert, ratio: 8, min_size: 20_000, tolerance: 1024}  # an update every 4 steps
params:
  env: *env
  steps: 10_000_000
  hidden: []
  lr: 1e-4
  target_every: 2000
  push_every: 100
  pull_every: 400
  explore_steps: 250_000
  final_epsilon: 0.01
  clip_rewards: true
