# @package _global_
# FedDyn under strong label skew, sized for a CPU. Compare with aggregator=fedavg.
defaults:
  - override /data: fashion_mnist
  - override /partition: dirichlet
  - override /model: supervised
  - override /backbone: mlp
  - override /aggregator: feddyn
clients: 100
clients_per_round: 10
rounds: 60
partition:
  alpha: 0.1
local:
  epochs: 2
  clip_norm: 10.0
  loop: lean
