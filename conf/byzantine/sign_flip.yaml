name: sign_flip
_target_: flight.faults.SignFlip
clients: 1  # how many are faulty, or a list of their ids
scale: 1.0  # they send minus this times their update
