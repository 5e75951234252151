# @package _global_
# SimCLR with a rotation loss, under FedU2's regulariser and server step.
defaults:
  - override /model: fedu2
  - override /update: replace
  - override /aggregator: fedu2
