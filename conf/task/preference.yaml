# @package _global_
defaults:
  - override /model: chat_lm

task:
  _target_: muster.tasks.preference.Preference
  tokenizer: ${model.name}
  template: null # a file with a Jinja chat template, in place of the model's own
  context: 1024 # the most tokens of a prompt with one reply; the rest is cut off
  held_out: 0.05 # the end of data.pairs that serves for evaluation, unless there is data.eval_pairs
  beta: 0.1 # the larger, the closer the model stays to its reference

data:
  pairs: null # a file or a glob. Or several: {help: GLOB, harm: GLOB}
  weights: null # of several, such as {help: 3, harm: 1}; null: by their sizes
  eval_pairs: null
  encoding: utf-8 # of CSV files

objective: {metric: loss, mode: min}

optim:
  lr: 1e-6

train:
  epochs: 1
  batch_size: 16
  micro_batch_tokens: 1024
  clip_grad: 1.0

eval:
  batch_size: 2
