# @package _global_
# Where Orchestra's published local training differs from the recipe `self_supervised`.
local:
  epochs: 10
  batch_size: 16
  lr: 0.003
  weight_decay: 0.0001
  schedule: constant
