# @package _global_
local:
  schedule: constant
