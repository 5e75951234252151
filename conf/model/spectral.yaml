defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: spectral
_target_: flight.models.Spectral
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
mu: 1.0  # the largest squared length of an embedding
