defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: byol
_target_: flight.models.BYOL
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
predictor: mlp  # the kind of predictor: mlp, linear or none
stop_gradient: true  # keep the gradient from the target; if false, the optimiser trains the target too
ema: true  # the target moves towards the online encoder after each step
momentum: 0.99  # the share of itself that the target keeps at each step
