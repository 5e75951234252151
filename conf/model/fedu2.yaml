defaults:
  - /recipe/self_supervised@_global_
  - /recipe/fedu2@_global_
  - _self_
name: fedu2
_target_: flight.models.SimCLRRotation
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
temperature: 0.07  # divides the cosines in the loss
rotation: true  # add the loss of telling how a third view was turned
