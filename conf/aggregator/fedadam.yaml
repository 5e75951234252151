name: fedadam
_target_: flight.aggregators.FedAdam
lr: 0.01  # the server's learning rate
beta1: 0.9  # decay of the mean delta
beta2: 0.99  # decay of the mean squared delta
tau: 0.001  # added to the root of the estimated squared delta; smaller is more adaptive
