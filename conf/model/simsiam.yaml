defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: simsiam
_target_: flight.models.SimSiam
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
predictor: mlp  # the kind of predictor: mlp or none
stop_gradient: true  # keep the gradient from the view that is being predicted
