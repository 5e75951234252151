defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: barlow_twins
_target_: flight.models.BarlowTwins
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
redundancy: 0.0051  # the weight of the correlations between different dimensions
scale: 0.1  # multiplies the loss
