# @package _global_
# Sized after Bulyan's MNIST experiment (El Mhamdi et al., 2018): 30 honest and 9 faulty clients, one gradient
# a round. These sizes are not checked against the paper; the fault, rate and length are flight's choice.
defaults:
  - override /data: mnist
  - override /partition: iid
  - override /model: supervised
  - override /backbone: mlp
  - override /aggregator: bulyan
  - override /byzantine: alie
clients: 39
rounds: 500
evaluate_every: 10
backbone:
  widths: [100]
aggregator:
  f: 9
byzantine:
  clients: 9
local:
  steps: 1
  batch_size: 83
  lr: 0.1
  loop: lean
