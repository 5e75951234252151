defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: byol
_target_: flight.models.BYOL
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
predictor: mlp  # mlp, linear or none
stop_gradient: true  # if false, the optimiser trains the target too
ema: true  # the target follows the online encoder
momentum: 0.99  # the share of itself that the target keeps at each step
