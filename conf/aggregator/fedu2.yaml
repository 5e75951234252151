# FedU2's server step, with its regulariser on the clients.
name: fedu2
_target_: flight.aggregators.FedU2
server_lr: 8.0  # sets the step's length whatever the deltas' are; this suits ResNet-18
weight: 0.01  # of the regulariser; 0 leaves it out
slices: 6  # its directions at each anchor
