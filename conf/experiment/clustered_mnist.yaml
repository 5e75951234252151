# @package _global_
# Clustered sampling's MNIST experiment (Fraboni et al., 2021): one digit and about 500 images a client.
defaults:
  - override /data: mnist
  - override /partition: classes
  - override /model: supervised
  - override /backbone: mlp
  - override /sampler: clustered_similarity
clients: 100
clients_per_round: 10
rounds: 600
data:
  limit: 50000
partition:
  per_client: 1
backbone:
  widths: [50]
local:
  steps: 50
  batch_size: 50
  lr: 0.01
  loop: lean
