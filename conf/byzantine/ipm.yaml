name: ipm
_target_: flight.faults.IPM
clients: 1  # how many are faulty, or a list of their ids
scale: 2.0  # epsilon: they send minus this times the honest mean
