# BYOL whose target does not follow the online encoder.
defaults:
  - byol
  - _self_
name: byol_no_ema
ema: false
