name: ipm
_target_: flight.faults.IPM
clients: 1  # the number of faulty clients, or a list of their ids
scale: 2.0  # epsilon: they send minus this times the honest mean
