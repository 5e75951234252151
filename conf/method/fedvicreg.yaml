# @package _global_
# VICReg under FedAvg.
defaults:
  - override /model: vicreg
  - override /update: replace
