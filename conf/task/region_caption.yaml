# @package _global_
defaults:
  - override /model: captioner

task:
  _target_: muster.tasks.region_caption.RegionCaption
  prompt: null # for models that take one
  max_tokens: 40 # of a caption, written or trained on
  beams: 1
  meteor: true # needs Java, which takes some seconds to start
  subset: false # with predictions=PATH, score only the regions that the file names
  pictures: 6 # how many regions to draw

data:
  annotations: null # a COCO file; without one, each photo is captioned and nothing scored
  images: null
  train_annotations: null # needed for training
  train_images: null # default: images

objective: {metric: CIDEr, mode: max}

optim:
  lr: 2e-4

train:
  epochs: 3
  batch_size: 8
  clip_grad: 1.0
  freeze: ["encoder.*"]

eval:
  batch_size: 8
