defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: moco_v2
_target_: flight.models.MoCo
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
projector: mlp  # mlp or linear
temperature: 0.2
momentum: 0.99  # the share of itself that the key encoder keeps at each step
queue: 4096  # keys; keep it below a client's number of images
