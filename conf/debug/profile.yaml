# @package _global_
# Writes profile/rankN.json, a trace of steps 5 to 9, for Perfetto or chrome://tracing.
train:
  profile: true
  max_steps: 10
  test: false

eval:
  limit: 8
