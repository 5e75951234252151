# @package _global_
# FedDyn's official CIFAR-10 example (Acar et al., 2021). Needs a GPU.
defaults:
  - override /data: cifar10
  - override /partition: iid
  - override /augment: crop_flip
  - override /model: supervised
  - override /backbone: lenet
  - override /aggregator: feddyn
clients: 100
rounds: 1000
aggregator:
  alpha: 0.01
  size_weighted: true
  eval_model: all_mean
local:
  epochs: 5
  batch_size: 50
  lr: 0.1
  weight_decay: 0.001
  clip_norm: 10.0
  loop: lean
