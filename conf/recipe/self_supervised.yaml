# @package _global_
# The local training of FedU and FedEMA. Every self-supervised model starts from it.
local:
  epochs: 5
  batch_size: 128
  drop_last: true
  lr: 0.032
  momentum: 0.9
  weight_decay: 0.0005
  schedule: cosine
