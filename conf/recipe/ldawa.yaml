# @package _global_
# Where L-DAWA's published local training differs from SimCLR's.
local:
  batch_size: 256
  lr: 0.03
  weight_decay: 0.0001
