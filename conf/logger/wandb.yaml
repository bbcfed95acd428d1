# Every key but _target_ goes to wandb.init. Null leaves it to W&B's own settings.
wandb:
  _target_: muster.runs.loggers.WandB
  project: muster
  entity: null
  mode: null # offline, where the nodes have no internet
