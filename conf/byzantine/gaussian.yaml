name: gaussian
_target_: flight.faults.Gaussian
clients: 1  # how many are faulty, or a list of their ids
scale: 1.0  # standard deviation of the noise that they send
