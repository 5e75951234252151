# @package _global_
# Soft separation and distillation.
defaults:
  - override /model: ssd
  - override /update: replace
