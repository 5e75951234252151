name: fedavgm
_target_: flight.aggregators.FedAvgM
lr: 1.0  # the server's learning rate
momentum: 0.9  # the server's momentum
