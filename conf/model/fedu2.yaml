defaults:
  - /recipe/self_supervised@_global_
  - /recipe/fedu2@_global_
  - _self_
name: fedu2
_target_: flight.models.SimCLRRotation
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
temperature: 0.07
rotation: true  # also tell how a third view was turned
