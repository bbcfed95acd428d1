# @package _global_
defaults:
  - override /model: detect_and_segment

task:
  _target_: muster.tasks.grounded_caption.GroundedCaption
  text_model: google-bert/bert-base-uncased # judges whether two phrases are alike, for recall
  meteor: true # needs Java, which takes some seconds to start
  subset: false # with predictions=PATH, score only the images that have a result
  pictures: 6 # how many photos to draw

data:
  images: null
  captions: null # <split>_gcg_coco_caption_gt.json
  masks: null # <split>_gcg_coco_mask_gt.json

objective: {metric: AP50, mode: max}

eval:
  batch_size: 1
