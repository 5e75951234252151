# MoCo's second version, with an MLP as its projector.
defaults:
  - /recipe/self_supervised@_global_
  - _self_
name: moco_v2
_target_: flight.models.MoCo
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
projector: mlp  # the kind of projector: mlp or linear
temperature: 0.2  # divides the cosines in the loss
momentum: 0.99  # the share of itself that the key encoder keeps at each step
queue: 4096  # the keys in the queue; keep it below a client's number of images
