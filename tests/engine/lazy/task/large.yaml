# @package _global_
task:
  _target_: engine.lazy.large.Large

model:
  _target_: engine.lazy.large.Net

optim:
  lr: 0.01

train:
  max_steps: 6
  batch_size: 6
  checkpoint_every: 2
  eval_every: 3
  log_every: 1

eval:
  batch_size: 2
