name: ditto
_target_: flight.rules.Ditto
strength: 1.0  # the strength of the pull on a client's own model towards the weights sent
epochs: null  # the passes over a client's data for its own model; null is the visit's budget
