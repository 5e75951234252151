# @package _global_
# 100 one-class clients, sized for a CPU. Compare with sampler=md.
defaults:
  - override /data: fashion_mnist
  - override /partition: classes
  - override /model: supervised
  - override /backbone: mlp
  - override /sampler: clustered_similarity
clients: 100
clients_per_round: 10
rounds: 60
partition:
  per_client: 1
local:
  epochs: 1
  loop: lean
