defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: simsiam
_target_: flight.models.SimSiam
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
predictor: mlp  # mlp or none
stop_gradient: true
