defaults:
  - /recipe/self_supervised@_global_
  - /recipe/fedsc@_global_
  - _self_
name: fedsc
_target_: flight.models.FedSC
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
mu: 4.0  # embeddings are shortened to at most its square root
share: true  # false sends no matrix, and contrasts within each client alone
passes: 5  # over a client's images, for its matrix
noise: 0.0  # deviation of the noise on each entry of that matrix; no privacy is claimed
