# Joins through Open MPI's variables.
defaults:
  - auto
  - _self_

launcher: mpi
