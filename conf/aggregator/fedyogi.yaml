name: fedyogi
_target_: flight.aggregators.FedYogi
lr: 0.01  # the server's learning rate
beta1: 0.9  # decay of the mean delta
beta2: 0.99  # the closer to 1, the more slowly the estimate of the squared delta changes
tau: 0.001  # added to the root of the estimated squared delta; smaller is more adaptive
