name: fedprox
_target_: flight.aggregators.FedProx
mu: 0.01  # strength of the pull towards the weights sent
