# @package _global_
# MoCo under FedAvg.
defaults:
  - override /model: moco
  - override /update: replace
