defaults:
  - /recipe/self_supervised@_global_
  - /recipe/fedsc@_global_
  - _self_
name: fedsc
_target_: flight.models.FedSC
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
mu: 4.0  # the largest squared length of an embedding
share: true  # exchange correlation matrices; false sends none, and contrasts within each client alone
passes: 5  # the passes over a client's images from which its matrix is made
noise: 0.0  # deviation of the noise on each entry of that matrix; no privacy is claimed
