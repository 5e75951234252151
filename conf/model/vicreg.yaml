defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: vicreg
_target_: flight.models.VICReg
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
invariance: 25.0  # weight of the distance between the views
variance: 25.0  # weight of the penalty on dimensions whose standard deviation is below 1
covariance: 1.0  # weight of the covariances between different dimensions
scale: 0.12  # multiplies the loss
