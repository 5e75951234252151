# @package _global_
# Assign-Then-Contrast across three image domains, two clients each. Compare with aggregator=local, fedavg or pooled.
defaults:
  - override /data: mixed
  - override /partition: iid
  - override /model: multitask
  - override /augment: gentle
  - override /aggregator: atc
clients: 6
rounds: 12
evaluate_every: 12
data:
  limit: 1000
  test_limit: 1000
  sources:
    cifar10: {name: cifar10, root: null, clients: 2}
    digits: {name: digits, clients: 2}
    fashion_mnist: {name: fashion_mnist, root: null, clients: 2}
aggregator:
  assign_rounds: 3
  objective_order: cycle
  groups: 3
  top_k: 2
  probe_size: 128
  probe_batch_size: 16
local:
  steps: 10
  batch_size: 32
  optimizer: adamw
  lr: 0.003
  weight_decay: 0.01
  schedule: linear
  warmup: 0.1
  clip_norm: 1.0
  keep_optimizer: true
  keep_statistics: true  # another client's BatchNorm statistics do not fit a model that has drifted from it
  loop: lean
