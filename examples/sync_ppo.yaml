# python -m conduit_hpc.launch examples/sync_ppo.yaml
actors: {count: 2, run: "sync_ppo:actor"}
learners: {count: 4, run: "sync_ppo:learner"}
tables:
  rollouts:
    capacity: 1024  # one generation, which the actors' environments share evenly
    batch_size: 64  # for each learner
    sampler: {kind: epochs, n: 4}
    fields:
      obs: {shape: [4], dtype: float32}
      action: {dtype: int64}
      log_prob: {dtype: float32}
      advantage: {dtype: float32}
      goal: {dtype: float32}
params: {envs: 8, generations: 30}
