# PPO on Meta-World's reaching task. It needs the extra `metaworld`.
seed: 0
actors: {count: 1, run: "conduit_hpc.agents.ppo:actor"}
learners: {count: 1, run: "conduit_hpc.agents.ppo:learner"}
tables:
  rollouts:
    env: &env {id: "metaworld:Meta-World/MT1", env_name: reach-v3, disable_env_checker: true}
    fields:  # Those of the env, less what PPO has no use for, and its own.
      {reward: null, next_obs: null, terminated: null, truncated: null,
       log_prob: {dtype: float32}, advantage: {dtype: float32}, value: {dtype: float32}}
    capacity: 2000
    batch_size: 100
    sampler: {kind: epochs, n: 10}
params:
  env: *env
  steps: 2_000_000
  envs: 4
  hidden: [128, 128]
