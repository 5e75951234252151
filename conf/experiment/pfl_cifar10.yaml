# @package _global_
# pfl-research's CIFAR-10 benchmark: 1,000 IID clients of 50 images. It needs a GPU.
defaults:
  - override /data: cifar10
  - override /partition: iid
  - override /model: supervised
  - override /backbone: pfl_cnn
clients: 1000
clients_per_round: 50
rounds: 1500
evaluate_every: 10
save:
  every: 500
local:
  epochs: 1
  batch_size: 10
  lr: 0.1
  stack: 50
