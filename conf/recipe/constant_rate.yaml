# @package _global_
# A learning rate that never changes.
local:
  schedule: constant
