# @package _global_
# Where SSD's published local training differs from that in self_supervised.yaml.
local:
  lr: 0.1
  weight_decay: 0.0001
  schedule: constant
