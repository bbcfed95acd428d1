# A cluster's settings. Copy this file, and use it as dist=NAME.
defaults:
  - slurm
  - _self_

partition: gpu
account: my-lab
time: "12:00:00"
gpus: 4
cpus: 8
mem: 200G
constraint: a100
setup:
  - module load cuda
  - export HF_HUB_OFFLINE=1
