tensorboard:
  _target_: muster.runs.loggers.TensorBoard
