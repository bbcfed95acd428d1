# @package _global_
# One quick pass through training, a checkpoint and evaluation.
train:
  max_steps: 2
  log_every: 1
  workers: 0
  test: false

eval:
  limit: 8
  workers: 0
