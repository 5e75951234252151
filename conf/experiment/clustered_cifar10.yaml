# @package _global_
# Clustered sampling's CIFAR-10 experiment (Fraboni et al., 2021). Needs a GPU. The authors also use
# partition.alpha 0.001 and 0.1, and 10 with local.lr=0.1.
defaults:
  - override /data: cifar10
  - override /partition: dirichlet
  - override /model: supervised
  - override /backbone: convnet
  - override /sampler: clustered_similarity
clients: 100
clients_per_round: 10
rounds: 1000
partition:
  alpha: 0.01
  sizes: [
    100, 100, 100, 100, 100, 100, 100, 100, 100, 100,
    250, 250, 250, 250, 250, 250, 250, 250, 250, 250,
    250, 250, 250, 250, 250, 250, 250, 250, 250, 250,
    250, 250, 250, 250, 250, 250, 250, 250, 250, 250,
    500, 500, 500, 500, 500, 500, 500, 500, 500, 500,
    500, 500, 500, 500, 500, 500, 500, 500, 500, 500,
    500, 500, 500, 500, 500, 500, 500, 500, 500, 500,
    750, 750, 750, 750, 750, 750, 750, 750, 750, 750,
    750, 750, 750, 750, 750, 750, 750, 750, 750, 750,
    1000, 1000, 1000, 1000, 1000, 1000, 1000, 1000, 1000, 1000]
local:
  steps: 100
  batch_size: 50
  lr: 0.05
  loop: lean
