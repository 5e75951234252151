# FedU2's server step, with its regulariser on the clients.
name: fedu2
_target_: flight.aggregators.FedU2
server_lr: 8.0  # the server's learning rate, which sets the step's length whatever the deltas' are; 8 suits ResNet-18
weight: 0.01  # the weight of the clients' regulariser; 0 leaves it out
slices: 6  # the regulariser's random directions at each anchor
