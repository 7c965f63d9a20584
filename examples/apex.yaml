# python -m conduit_hpc.launch examples/apex.yaml
actors: {count: 2, run: "apex:actor"}
learners: {count: 1, run: "apex:learner"}
tables:
  replay:
    env: CartPole-v1
    capacity: 100_000
    batch_size: 128
    sampler: {kind: prioritized, alpha: 0.6, beta: 0.4}
    view: {kind: transitions, n_step: 3, gamma: 0.99}
    limiter: {kind: samples_per_insert, ratio: 8, min_size: 1000, tolerance: 4000}
params: {envs: 8, updates: 3000}
