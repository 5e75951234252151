defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: barlow_twins
_target_: flight.models.BarlowTwins
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
redundancy: 0.0051  # weight of the correlations between different columns
scale: 0.1  # multiplies the loss
