# FedEMA: the further a client has diverged, the more it keeps of its own encoder and predictor.
defaults:
  - replace
  - _self_
name: fedema
encoder: fedema
predictor: fedema
