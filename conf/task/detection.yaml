# @package _global_
defaults:
  - override /model: detector

task:
  _target_: muster.tasks.detection.Detection
  iou_type: bbox # bbox, segm
  segmenter: facebook/sam-vit-base # turns the detector's boxes into masks for segm
  threshold: 0.0 # keep detections that score above it
  flip: true # mirror half of the training photos
  backbone_lr: 1e-5
  head_lr: 2e-3 # of the new class head; optim.lr is for the rest
  subset: false # with predictions=PATH, score only the images that the file names
  pictures: 6 # how many photos to draw

data:
  annotations: null # a COCO file; without one, the whole folder is predicted and nothing scored
  images: null
  train_annotations: null # needed for training
  train_images: null # default: images

objective: {metric: AP, mode: max}

optim:
  lr: 2e-5
  weight_decay: 1e-4

train:
  epochs: 10
  batch_size: 8
  micro_batch_size: 1 # photos in one pass are padded and share the loss's normalisers
  clip_grad: 0.1

eval:
  batch_size: 1
