defaults:
  - replace
  - _self_
name: fedu
predictor: dapu
