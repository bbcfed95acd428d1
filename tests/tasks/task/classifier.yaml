# @package _global_
defaults:
  - override /model: null
  - override /schedule: constant

task: {_target_: classifier.Classifier, token: ""}
model: {_target_: classifier.network}
objective: {metric: loss, mode: min}
optim: {lr: 0.01}
schedule: {warmup_steps: 0}
train: {max_steps: 40, batch_size: 20, log_every: 1, eval_every: 10, checkpoint_every: 10}
