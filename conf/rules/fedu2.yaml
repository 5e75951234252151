# FedU2's regulariser on its own, for use with any aggregator.
_target_: flight.aggregators.FedU2Client
weight: 0.01  # the weight of the pull towards random points on the sphere
slices: 6  # the regulariser's random directions at each anchor
