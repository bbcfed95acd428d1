# @package _global_
defaults:
  - override /model: null

task:
  _target_: finetune.FineTuning
  sizes: [128, 128, 160, 160, 192, 192, 224] # of each epoch's pictures; the last holds from then on
  layer_decay: 0.75

data:
  folder: ??? # with train/, val/ and test/

model:
  _target_: finetune.classifier
  name: microsoft/resnet-50

objective: {metric: balanced_accuracy, mode: max}

optim:
  lr: 5e-4
  weight_decay: 0.05

schedule:
  warmup_epochs: 1

train:
  epochs: 10
  eval_every: epoch
  checkpoint_every: epoch
