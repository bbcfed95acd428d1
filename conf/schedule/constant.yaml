shape: constant
warmup_steps: 0
