# FedBuff, which is asynchronous: a round is one server step, and clients_per_round clients are at work at a time.
name: fedbuff
_target_: flight.aggregators.FedBuff
buffer: 10  # updates in one server step
lr: 1.0  # the server's learning rate
exponent: 0.5  # an update that is t steps stale weighs (1 + t) ** -exponent
