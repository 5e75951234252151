defaults:
  - replace
  - _self_
name: fedema
encoder: fedema
predictor: fedema
