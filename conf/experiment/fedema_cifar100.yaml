# @package _global_
# The non-IID CIFAR-100 setting of Zhuang et al. (2022). It needs a GPU.
defaults:
  - override /data: cifar100
  - override /partition: classes
  - override /backbone: resnet18
  - override /update: fedema
clients: 5
rounds: 100
evaluate_every: 10
evaluate: [linear]
backbone:
  init: conv_default  # as in the authors' code
partition:
  per_client: 20
