# @package _global_
# BYOL with a divergence-aware predictor.
defaults:
  - override /model: byol
  - override /update: fedu
