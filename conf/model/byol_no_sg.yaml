# BYOL whose target is also trained by the optimiser.
defaults:
  - byol
  - _self_
name: byol_no_sg
stop_gradient: false
