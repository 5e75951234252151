# @package _global_
# SimCLR under L-DAWA.
defaults:
  - override /model: simclr
  - override /aggregator: ldawa
  - override /recipe: ldawa
