# PPO on a SYNTHETIC environment with the shapes of Open X-Embodiment, 248 kB a step: a load, not a task.
seed: 0
actors: {count: 1, run: "conduit_hpc.agents.ppo:actor"}
learners: {count: 1, run: "conduit_hpc.agents.ppo:learner"}
tables:
  rollouts:
    env: &env {id: "conduit_hpc.agents.envs:SyntheticOpenX-v0"}
    fields:  # Those of the env, less what PPO has no use for, and its own.
      {reward: null, next_obs: null, terminated: null, truncated: null,
       log_prob: {dtype: float32}, advantage: {dtype: float32}, value: {dtype: float32}}
    capacity: 1024
    batch_size: 64
    sampler: {kind: epochs, n: 4}
params:
  env: *env
  steps: 100_000
  envs: 8
  gamma: 0.5
  horizon: 16  # so that rows cross to the learners during the rollout
