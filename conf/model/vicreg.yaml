defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: vicreg
_target_: flight.models.VICReg
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
invariance: 25.0  # weight of the distance between the views
variance: 25.0  # of the spread which a column lacks
covariance: 1.0  # of the covariances between columns
scale: 0.12  # multiplies the loss
