# @package _global_
# FedX on SimCLR.
defaults:
  - override /model: fedx
  - override /update: replace
