# @package _global_
# Where FedU2's published local training differs from the recipe `self_supervised`.
local:
  lr: 0.048
  weight_decay: 0.0001
  schedule: constant
