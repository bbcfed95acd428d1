# @package _global_
defaults:
  - digits
  - _self_

trainer:
  _target_: sam.SharpnessAware
  radius: 0.05
