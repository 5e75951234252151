# @package _global_
# A fifth of CIFAR-10 on five clients of two classes each, sized for a CPU.
defaults:
  - override /data: cifar10
  - override /partition: classes
  - override /augment: standard
rounds: 20
evaluate_every: 5
data:
  limit: 10000
augment:
  crop_min: 0.3
  brightness: 0.4
  contrast: 0.4
  saturation: 0.4
  hue: 0.1
model:  # each model takes the keys that it has
  momentum: 0.9
  temperature: 0.2
  target_temperature: 0.2  # FedX's, which should equal its temperature
  queue: 1024
  clusters: 32  # Orchestra's; five clients bring 80 points
  mu: 10.0  # of the spectral loss and FedSC
  redundancy: 0.1  # Barlow Twins'; the published value is for 8,192 columns, and here there are 64
aggregator:
  server_lr: 2.0  # FedU2's
local:
  epochs: 2
  batch_size: 128
  drop_last: true
  lr: 0.1
  momentum: 0.9
  weight_decay: 0.0005
  schedule: cosine
