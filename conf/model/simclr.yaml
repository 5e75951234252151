defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: simclr
_target_: flight.models.SimCLR
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
temperature: 0.07
