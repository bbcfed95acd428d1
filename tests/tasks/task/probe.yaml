# @package _global_
defaults:
  - override /model: probe

task:
  _target_: probe.Probe
  text: ""
  file: null
  pause: 0.0
  slow_rank: null
  fault: null
  fault_rank: 0
  fault_while: null
  hold_while: null

objective: {metric: error, mode: min}

optim:
  lr: 0.05

train:
  max_steps: 12
  batch_size: 8
  micro_batch_size: 2
  exact: true
  log_every: 1
  checkpoint_every: 4

eval:
  batch_size: 2
