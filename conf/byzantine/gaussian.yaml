name: gaussian
_target_: flight.faults.Gaussian
clients: 1  # the number of faulty clients, or a list of their ids
scale: 1.0  # standard deviation of the noise that they send
