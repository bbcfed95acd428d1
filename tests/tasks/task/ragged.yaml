# @package _global_
defaults:
  - override /model: toy
  - override /optim: sgd
  - override /schedule: constant

task: {_target_: ragged.Ragged, order: shuffled, pads: false}
optim: {lr: 0.05}
schedule: {warmup_steps: 0}
train: {max_steps: 4, batch_size: 20, log_every: 1}
eval: {batch_size: 3}
