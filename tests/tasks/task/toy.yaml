# @package _global_
defaults:
  - override /model: toy

task:
  _target_: toy.Toy
  samples: 23
  held_out: 7
  augment: false
  pause: 0.0

objective: {metric: error, mode: min}

optim:
  lr: 0.05

schedule:
  warmup_steps: 2

train:
  max_steps: 14
  batch_size: 10 # an epoch has steps of 10, 10 and 3
  log_every: 1
  eval_every: 5
  checkpoint_every: 2

eval:
  batch_size: 2
