# SimSiam without a predictor or the stop-gradient.
defaults:
  - simsiam
  - _self_
name: symmetric_no_sg
predictor: none
stop_gradient: false
