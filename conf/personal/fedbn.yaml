# Each client keeps its BatchNorm layers.
name: fedbn
_target_: flight.rules.FedBN
