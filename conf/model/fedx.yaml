defaults:
  - /recipe/self_supervised@_global_
  - /recipe/fedx@_global_
  - _self_
name: fedx
_target_: flight.models.FedX
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
temperature: 0.1
target_temperature: 0.1  # of the mean of the two views' relations to the random images
