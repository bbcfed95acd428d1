# @package _global_
defaults:
  - override /model: causal_lm

task:
  _target_: muster.tasks.language_model.LanguageModel
  tokenizer: ${model.name}
  context: 128 # tokens in a sample
  held_out: 0.05 # the end of data.text that serves for evaluation, unless there is data.eval_text

data:
  text: null # a plain text file
  eval_text: null
  encoding: utf-8

objective: {metric: perplexity, mode: min}

optim:
  lr: 5e-5

train:
  epochs: 3
  batch_size: 8
  clip_grad: 1.0

eval:
  batch_size: 4
