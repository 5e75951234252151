defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: simclr
_target_: flight.models.SimCLR
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
temperature: 0.07  # divides the cosines in the loss
