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
  ema: 0.75
  patience: null
  log_every: 1
  eval_every: 5
  checkpoint_every: 2
  keep_checkpoints: 1
  overfit: false
  detect_anomaly: false
  profile: false
  checkpoint_minutes: null
  max_bad_samples: 0
  max_bad_steps: 0
  spike_factor: null
dist:
  launcher: single
  timeout: 4800
  print_all: false
  backend: auto
  device: auto
model:
  _target_: toy.Net
  rough: true
  branches: false
  tied: false
  transposed: false
  ballast: 0
optim:
  _target_: torch.optim.SGD
  lr: 0.05
  momentum: 0.9
  weight_decay: 0.0
schedule:
  shape: cosine
  warmup_steps: 2
  final_ratio: 0.01
task:
  _target_: toy.Toy
  samples: 23
  held_out: 7
  augment: true
  pause: 0.0
