# @package _global_
# The encoder as it is initialised.
defaults:
  - override /update: replace
rounds: 0
