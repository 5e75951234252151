defaults:
  - byol
  - _self_
name: byol_no_ema
ema: false
