# @package _global_
# BYOL with a divergence-aware blend and the autoscaler.
defaults:
  - override /model: byol
  - override /update: fedema
