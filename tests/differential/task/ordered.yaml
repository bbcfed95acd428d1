# @package _global_
defaults:
  - override /model: null
  - override /optim: null
  - override /schedule: null

task:
  _target_: differential.ordered.Ordered
  order: weighted
  noise: 0.0

model:
  _target_: differential.ordered.model

optim:
  _target_: torch.optim.SGD
  lr: 0.05
  momentum: 0.9

schedule: {shape: linear, warmup_steps: 2, warmup_epochs: 1, final_ratio: 0}

objective: {metric: error, mode: min}

train:
  epochs: 3
  batch_size: 8
  log_every: 1
  eval_every: epoch
  checkpoint_every: epoch
