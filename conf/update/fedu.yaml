# FedU: a client takes the global predictor only while it has diverged little.
defaults:
  - replace
  - _self_
name: fedu
predictor: dapu
