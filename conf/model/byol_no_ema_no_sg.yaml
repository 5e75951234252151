defaults:
  - byol
  - _self_
name: byol_no_ema_no_sg
ema: false
stop_gradient: false
