# FedU2's regulariser on its own, for use with any aggregator.
_target_: flight.aggregators.FedU2Client
weight: 0.01  # of the pull towards random points on the sphere
slices: 6  # the directions at each anchor
