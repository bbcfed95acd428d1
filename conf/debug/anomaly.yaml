# @package _global_
# Names the forward operation whose gradient is not finite. Slow.
train:
  detect_anomaly: true
  log_every: 1
  compile: false
