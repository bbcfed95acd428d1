# @package _global_
defaults:
  - override /model: two_towers

task:
  _target_: muster.tasks.retrieval.Retrieval
  max_tokens: 40 # of a caption
  subset: false # with predictions=PATH, score only the photos that the file names

data:
  annotations: null # a COCO captions file; without one, each photo is embedded and nothing scored
  images: null
  train_annotations: null # needed for training
  train_images: null # default: images

objective: {metric: mean_recall, mode: max}

optim:
  lr: 2e-3 # of the projections and the temperature

train:
  epochs: 10
  batch_size: 64 # all of it is compared, whatever the ranks and micro-batches
  clip_grad: 1.0
  groups: [{match: "*_tower.*", lr: 1e-5}]

eval:
  batch_size: 16
