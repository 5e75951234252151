name: sign_flip
_target_: flight.faults.SignFlip
clients: 1  # the number of faulty clients, or a list of their ids
scale: 1.0  # they send minus this times their update
