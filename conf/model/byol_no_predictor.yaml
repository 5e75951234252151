# BYOL without a predictor.
defaults:
  - byol
  - _self_
name: byol_no_predictor
predictor: none
