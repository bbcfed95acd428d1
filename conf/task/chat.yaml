# @package _global_
defaults:
  - override /model: chat_lm

task:
  _target_: muster.tasks.chat.Chat
  tokenizer: ${model.name}
  template: null # a file with a Jinja chat template, in place of the model's own
  context: 1024 # the most tokens of a chat; the rest is cut off
  held_out: 0.05 # the end of data.chats that serves for evaluation, unless there is data.eval_chats
  generate: 0 # evaluation also answers each chat's last prompt, with at most so many tokens

data:
  chats: null # a file or a glob. Or several: {math: GLOB, code: GLOB}
  weights: null # of several, such as {math: 3, code: 1}; null: by their sizes
  eval_chats: null
  encoding: utf-8 # of CSV files

objective: {metric: loss, mode: min}

optim:
  lr: 2e-5

train:
  epochs: 1
  batch_size: 16
  micro_batch_tokens: 1024
  clip_grad: 1.0

eval:
  batch_size: 4
