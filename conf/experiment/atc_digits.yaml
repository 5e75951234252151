# @package _global_
# Assign-Then-Contrast on small clients of five digits each. Compare with aggregator=local, fedavg or pooled.
defaults:
  - override /data: digits
  - override /partition: classes
  - override /model: multitask
  - override /augment: gentle
  - override /aggregator: atc
clients: 6
rounds: 12
evaluate_every: 3
data:
  limit: 300
partition:
  per_client: 5
aggregator:
  assign_rounds: 3
  objective_order: cycle
  groups: 2
  top_k: 3
  probe_batch_size: 16
local:
  steps: 6
  batch_size: 25
  optimizer: adamw
  lr: 0.003
  weight_decay: 0.01
  schedule: linear
  warmup: 0.1
  clip_norm: 1.0
  keep_optimizer: true
  keep_statistics: true  # another client's BatchNorm statistics do not fit a model that has drifted from it
  loop: lean
