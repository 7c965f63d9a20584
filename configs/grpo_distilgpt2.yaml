# GRPO on DistilGPT2, which learns to go on in words that start with "s". It needs the extra `grpo`.
seed: 0
actors: {count: 1, run: "conduit_hpc.agents.grpo:actor"}
learners: {count: 1, run: "conduit_hpc.agents.grpo:learner"}
tables:
  groups:
    capacity: 2
    batch_size: 1
    sampler: fifo
    max_staleness: 4
    fields:
      prompt: {shape: [64], dtype: int64, ragged: true}
      responses: {shape: [&group 16, &length 4], dtype: int64}
      log_probs: {shape: [*group, *length], dtype: float32}
      advantages: {shape: [*group], dtype: float32}
params:
  model: distilbert/distilgpt2
  updates: 60
  group: *group
  length: *length
