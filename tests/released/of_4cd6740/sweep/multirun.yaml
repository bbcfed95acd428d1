hydra:
  run:
    dir: outputs/${run_name:}
  sweep:
    dir: /muster/sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra_plugins.muster_launcher.MusterLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: Muster
    header: 'Muster: give group=option and key=value overrides; -m sweeps. See docs/config.md.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks:
    folder:
      _target_: muster.app.config.LeaveFolderToRankZero
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir=sweep
    - hydra.mode=MULTIRUN
    task:
    - task=toy
    - train.keep_checkpoints=1
    - optim.lr=0.05,0.01,0.02
  job:
    name: experiment
    chdir: null
    override_dirname: optim.lr=0.05,0.01,0.02,task=toy,train.keep_checkpoints=1
    id: ???
    num: ???
    config_name: train
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /muster
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: muster.conf
      schema: pkg
      provider: main
    - path: /muster/tests/tasks
      schema: file
      provider: command-line
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      debug: null
      experiment: null
      stored: run
      task: toy
      logger: null
      schedule: cosine
      optim: adamw
      model: toy
      dist: auto
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: none
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: muster
      hydra/output: default
  verbose: false
seed: 0
threads: 1
tf32: null
cudnn_benchmark: false
objective:
  metric: error
  mode: min
repeats:
- seed
weights_entry: null
data: {}
eval:
  batch_size: 2
  workers: 0
  precision: fp32
  limit: null
  strategy: null
guards:
  weights: true
  data: true
  frozen: true
  passes: true
  finite: true
resume: null
fork: null
train:
  max_steps: 14
  epochs: 1
  batch_size: 10
  micro_batch_size: null
  drop_last: false
  workers: 0
  precision: fp32
  clip_grad: null
  compile: false
  strategy: ddp
  activation_checkpointing: false
  exact: false
  exact_lanes: 8
  init_from: null
  freeze: []
  groups: []
  ema: null
  patience: null
  log_every: 1
  eval_every: 5
  checkpoint_every: 2
  checkpoint_minutes: null
  keep_checkpoints: 1
  max_bad_samples: 0
  max_bad_steps: 0
  spike_factor: null
  overfit: false
  detect_anomaly: false
  profile: false
dist:
  launcher: auto
  timeout: 4800
  print_all: false
  backend: auto
  device: auto
model:
  _target_: toy.Net
  rough: false
  branches: false
  tied: false
  transposed: false
  ballast: 0
optim:
  _target_: torch.optim.AdamW
  lr: 0.05
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
schedule:
  shape: cosine
  warmup_steps: 2
  final_ratio: 0.01
task:
  _target_: toy.Toy
  samples: 23
  held_out: 7
  augment: false
  pause: 0.0
