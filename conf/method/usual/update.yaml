# @package _global_
# A method includes this to set aside the update rule of an experiment, and still accept one on the command line.
defaults:
  - override /update: replace
