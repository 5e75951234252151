# L-DAWA: each layer of a client is multiplied by its cosine with the layer that was sent.
name: ldawa
_target_: flight.aggregators.LDAWA
weighting: uniform  # the clients' shares: uniform, size (the sampler's weights) or loss (softmax of minus train/loss)
layerwise: true  # each layer has its own cosine; false gives each client one (M-DAWA)
warmup: 3  # the first rounds, which use plain FedAvg
scale_buffers: true  # scale BatchNorm's statistics too
