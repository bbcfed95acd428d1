defaults:
  - base
  - _self_
  - dist: auto
  - model: null # each task names its own
  - optim: null # A task's file may choose these three, for train.py.
  - schedule: null
  - logger: null
  - task: digits
  - optional stored: run # the config of the run that checkpoint= names
  - experiment: null

checkpoint: null # a run, one of its checkpoints, or a weights file
predictions: null # score this file, with no model
