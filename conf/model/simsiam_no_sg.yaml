# SimSiam without the stop-gradient.
defaults:
  - simsiam
  - _self_
name: simsiam_no_sg
stop_gradient: false
