# @package _global_
# FedEMA on the digits that ship with scikit-learn: five clients of two classes each.
defaults:
  - override /partition: classes
  - override /update: fedema
rounds: 20
model:
  momentum: 0.9
  temperature: 0.2
  queue: 256
local:
  epochs: 3
  batch_size: 64
  lr: 0.1
