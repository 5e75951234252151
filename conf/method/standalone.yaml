# @package _global_
# Each client trains alone.
defaults:
  - override /update: replace
  - override /aggregator: local
