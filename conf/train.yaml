# Later entries win: a task's file overrides this one, and the command line overrides all.
defaults:
  - base
  - _self_
  - dist: auto
  - model: null # each task names its own
  - optim: adamw
  - schedule: cosine
  - logger: null
  - task: digits
  - optional stored: run # the config of the run that resume= or fork= names
  - experiment: null
  - debug: null

resume: null # a run folder to continue, with its stored config
fork: null # a checkpoint from which a new run branches off, with its run's config

halving: # in a sweep, stop the jobs that are losing
  first_steps: null # all jobs pause here, and are ranked by the objective
  factor: 3 # the best one in so many go on, to so many times as many steps

trainer:
  _target_: muster.engine.Trainer # or a subclass with its own train_step

train:
  max_steps: null
  epochs: 1 # the length where max_steps is null
  batch_size: 64 # over all ranks together
  micro_batch_size: null # the most that one forward pass takes; auto finds what fits
  micro_batch_tokens: null # the same, as a sum of the task's lengths
  drop_last: false
  workers: 0

  precision: fp32 # fp32, bf16, fp16
  clip_grad: null # the largest gradient norm
  compile: false
  strategy: ddp # ddp, fsdp
  activation_checkpointing: false
  exact: false # bit-identical weights on any number of ranks
  exact_lanes: 8 # the most ranks that exact mode can keep busy

  init_from: null # a run, a checkpoint or a weights file
  freeze: [] # glob patterns of parameter names
  groups: [] # such as [{match: "backbone.*", lr: 1e-5}]
  ema: null # the decay of an average of the weights
  ema_warmup: false # the decay rises to that from 0, as timm's does
  test: true # score the task's test_data() at the end
  patience: null # stop after so many evaluations without a better objective

  log_every: 10
  eval_every: 500 # steps; epoch; or null, for the end only
  checkpoint_every: 500
  checkpoint_minutes: 10 # also save when so much time has passed since the last save
  keep_checkpoints: 3

  max_bad_samples: 0 # how many different unreadable samples may be left out of their batches
  max_bad_steps: 0 # how many steps in a row may be skipped for a gradient that is not finite
  spike_factor: null # also skip a step whose gradient norm is over this multiple of the median

  overfit: false # these three are set by conf/debug/
  detect_anomaly: false
  profile: false
