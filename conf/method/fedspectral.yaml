# @package _global_
# The spectral contrastive loss under FedAvg.
defaults:
  - override /model: spectral
  - override /update: replace
