# @package _global_
# Barlow Twins under FedAvg.
defaults:
  - override /model: barlow_twins
  - override /update: replace
