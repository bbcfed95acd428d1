shape: constant
warmup_steps: 0
warmup_ratio: null # of the run. Either of these replaces warmup_steps.
warmup_epochs: null
