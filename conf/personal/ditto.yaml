name: ditto
_target_: flight.rules.Ditto
strength: 1.0  # of the pull on a client's own model towards the weights sent
epochs: null  # for that model; null is the visit's budget
