# @package _global_
# Trains on the first batch again and again. A model that works takes the loss to about zero.
train:
  overfit: true
  max_steps: 200
  eval_every: null
  checkpoint_every: null
  test: false

eval:
  limit: 8
