# @package _global_
# Where SSD's published local training differs from the recipe `self_supervised`.
local:
  lr: 0.1
  weight_decay: 0.0001
  schedule: constant
