# @package _global_
# How text models train unless told otherwise.
local:
  batch_size: 32
  optimizer: adamw
  lr: 0.0005
  weight_decay: 0.01
  schedule: linear
  warmup: 0.1
  clip_norm: 1.0
  keep_optimizer: true
