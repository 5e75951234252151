# SimSiam without a predictor.
defaults:
  - simsiam
  - _self_
name: symmetric
predictor: none
