# One process, with no process group.
defaults:
  - auto
  - _self_

launcher: single
