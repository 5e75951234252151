# @package _global_
# FedEMA on the digits that ship with scikit-learn: five clients of two classes each.
defaults:
  - override /partition: classes
  - override /augment: gentle
  - override /update: fedema
rounds: 20
model:
  momentum: 0.9
  temperature: 0.2
  target_temperature: 0.2  # FedX's, which should equal its temperature
  queue: 256
augment:
  crop_min: 0.85
  rotation: 10.0
local:
  epochs: 2
  batch_size: 64
  optimizer: adam
  lr: 0.003
