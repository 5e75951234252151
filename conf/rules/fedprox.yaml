# FedProx's penalty on its own, for use with any aggregator.
_target_: flight.aggregators.FedProxClient
mu: 0.01  # strength of the pull towards the weights sent
