# @package _global_
# One client holds all the data.
defaults:
  - override /partition: iid
  - override /update: replace
clients: 1
clients_per_round: null
