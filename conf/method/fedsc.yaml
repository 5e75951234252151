# @package _global_
# FedSC, whose model brings the exchange of matrices. It works beside any aggregator with a global model.
defaults:
  - override /model: fedsc
  - override /update: replace
