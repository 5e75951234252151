# @package _global_
# BYOL under FedAvg.
defaults:
  - override /model: byol
  - override /update: replace
