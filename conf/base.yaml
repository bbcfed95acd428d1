# What train.yaml and evaluate.yaml share. docs/config.md explains every key.
defaults:
  - override /hydra/launcher: muster
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
  - _self_

seed: 0
threads: auto # of torch, in each rank: the job's cores over its ranks on a host; 1 in exact mode
tf32: null # whether a GPU may round fp32 to TF32; default: torch's, in convolutions only
cudnn_benchmark: false # cuDNN times its kernels for each new shape, and takes the fastest

# What picks the best checkpoint, orders a sweep and is returned to a sweeper.
objective:
  metric: null
  mode: max

repeats: [seed] # swept keys whose values are repeats of one setting, such as seeds or folds
weights_entry: null # which part of another trainer's file to load, where several fit the model

data: {}

eval:
  batch_size: 64 # for each rank; auto halves it when memory runs out
  workers: 0
  precision: null # fp32, bf16, fp16; default: train.precision
  limit: null # evaluate only the first so many samples
  strategy: null # ddp, fsdp; default: train.strategy in training, and ddp in evaluate.py
  split: eval # in evaluate.py: eval, or test for the task's test_data()

# Checks of what the engine assumes. Each stops the run with a message that names the cause.
guards:
  weights: true # the ranks hold the same weights and optimizer state
  data: true # the ranks and loader workers read the same samples, and evaluation has others
  frozen: true # the stored frozen parameters are those that the run wrote
  passes: true # what a forward pass changes does not depend on how the batch is split
  finite: true # buffers stay finite, and fp16 does not skip step after step
  resume: true # the first step after a resume gives the loss that was recorded for it

hydra:
  run:
    dir: outputs/${run_name:}
  sweep:
    dir: outputs/sweep_${run_name:}
  help:
    app_name: Muster
    header: "Muster: give group=option and key=value overrides; -m sweeps. See docs/config.md.\n"
  output_subdir: null # Hydra would write it from every rank
  callbacks:
    folder:
      _target_: muster.app.config.LeaveFolderToRankZero
    direction:
      _target_: muster.app.config.FollowTheObjective
