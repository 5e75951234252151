# @package _global_
# Where FedX's published local training differs from the recipe `self_supervised`.
local:
  epochs: 10
  batch_size: 64
  lr: 0.01
  weight_decay: 0.00001
  schedule: constant
