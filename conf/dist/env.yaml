# Joins through RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT.
defaults:
  - auto
  - _self_

launcher: env
