# BYOL whose target is trained by the optimiser, and does not follow the online encoder.
defaults:
  - byol
  - _self_
name: byol_no_ema_no_sg
ema: false
stop_gradient: false
