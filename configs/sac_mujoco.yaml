# SAC on MuJoCo's HalfCheetah. It needs the extra `mujoco`.
seed: 0
actors: {count: 1, run: "conduit_hpc.agents.sac:actor"}
learners: {count: 1, run: "conduit_hpc.agents.sac:learner"}
tables:
  replay:
    env: &env {id: HalfCheetah-v5}
    fields: {obs: {dtype: float32}}  # The simulator's are float64.
    capacity: 1_000_000
    batch_size: 256
    view: {kind: transitions, gamma: 0.99}
    limiter: {kind: samples_per_insert, ratio: 256, min_size: 10_000, tolerance: 4096}  # an update a step
params:
  env: *env
  steps: 1_000_000
  random_steps: 10_000
