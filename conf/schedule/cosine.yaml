shape: cosine
warmup_steps: 20
final_ratio: 0.01 # of the peak rate
