# @package _global_
# Where FedU2's published local training differs from that in self_supervised.yaml.
local:
  lr: 0.048
  weight_decay: 0.0001
  schedule: constant
