# FedDecorr: penalises correlations between the backbone's features.
_target_: flight.rules.FedDecorr
weight: 0.1  # of the term, which also grows with the batch size
