# @package _global_
# SimCLR under FedAvg.
defaults:
  - override /model: simclr
  - override /update: replace
