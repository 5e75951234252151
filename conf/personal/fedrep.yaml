name: fedrep
_target_: flight.rules.FedRep
head: head  # the layer that each client keeps
head_epochs: 10  # the passes for the head alone, before the rest trains for the visit's budget
