# @package _global_
# python train.py -m experiment=digits_search    (needs the optuna extra)
defaults:
  - override /task: digits
  - override /hydra/sweeper: optuna

train:
  epochs: 5

hydra:
  sweeper:
    n_trials: 12
    n_jobs: 2 # trials that are proposed at a time
    sampler:
      seed: 0 # The same command then proposes the same trials, and skips the finished ones.
      n_startup_trials: 4
    params:
      optim.lr: tag(log, interval(1e-4, 1e-1))
      model.width: choice(8, 16, 32)
      model.dropout: interval(0.0, 0.5)
