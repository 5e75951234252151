name: fedadagrad
_target_: flight.aggregators.FedAdagrad
lr: 0.1  # the server's learning rate
beta1: 0.0  # decay of the mean delta
tau: 0.001  # added to the root of the summed squared deltas; smaller is more adaptive
