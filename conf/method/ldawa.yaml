# @package _global_
# SimCLR under L-DAWA.
defaults:
  - usual/update
  - override /model: simclr
  - override /aggregator: ldawa
  - override /recipe: ldawa
