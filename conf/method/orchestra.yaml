# @package _global_
# Orchestra, whose model brings the server's clustering.
defaults:
  - override /model: orchestra
  - override /update: replace
