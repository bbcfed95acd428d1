shape: linear
warmup_steps: 20
warmup_ratio: null # of the run. Either of these replaces warmup_steps.
warmup_epochs: null
final_ratio: 0.01 # of the peak rate
