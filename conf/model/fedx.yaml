defaults:
  - /recipe/self_supervised@_global_
  - /recipe/fedx@_global_
  - _self_
name: fedx
_target_: flight.models.FedX
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
temperature: 0.1  # divides the cosines in the loss
target_temperature: 0.1  # the temperature in the target of the relational terms
