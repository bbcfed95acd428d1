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
checkpoint: sweep/0
predictions: null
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
task:
  _target_: toy.Toy
  samples: 23
  held_out: 7
  augment: false
  pause: 0.0
