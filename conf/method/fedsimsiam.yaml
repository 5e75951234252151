# @package _global_
# SimSiam under FedAvg.
defaults:
  - override /model: simsiam
  - override /update: replace
