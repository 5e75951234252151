# @package _global_
# Where FedSC's published local training differs from the recipe `self_supervised`.
local:
  batch_size: 512
  lr: 0.03
  clip_norm: 3.0
