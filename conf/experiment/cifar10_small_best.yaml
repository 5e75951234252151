# @package _global_
# The best combination found for cifar10_small's clients, backbone, rounds and epochs: SimCLR with FedDecorr.
defaults:
  - cifar10_small
  - override /model: simclr
  - _self_
rules:
  feddecorr:
    weight: 0.03
