# Warm-up, a stable learning rate, and a linear decay at the end.
shape: wsd
warmup_steps: 20
warmup_ratio: null # of the run. Either of these replaces warmup_steps.
warmup_epochs: null
decay_ratio: 0.2 # the share of the run that the decay takes
final_ratio: 0.0 # of the peak learning rate
