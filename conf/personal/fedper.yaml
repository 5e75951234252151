name: fedper
_target_: flight.rules.FedPer
head: head  # the layer that each client keeps
