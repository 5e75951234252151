defaults:
  - /recipe/self_supervised@_global_
  - /recipe/ssd@_global_
  - _self_
name: ssd
_target_: flight.models.SSD
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the projector's output width; null is the backbone's width, and no other is allowed
uniformity: 1.0  # weight of the term that spreads the embeddings
separation: 1.0  # weight of the pull towards the client's own directions
scale: 10.0  # how far the target of that pull is stretched along those directions
distillation: 0.1  # weight of the divergence between projections and features
distillation_temperature: 0.5  # the temperature of that divergence
