# @package _global_
# MoCo v2 under FedAvg.
defaults:
  - override /model: moco_v2
  - override /update: replace
