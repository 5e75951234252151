defaults:
  - simsiam
  - _self_
name: symmetric
predictor: none
