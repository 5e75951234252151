# FedDecorr: penalises correlations between the backbone's features.
_target_: flight.rules.FedDecorr
weight: 0.1  # the weight of this term in the loss, which also grows with the batch size
