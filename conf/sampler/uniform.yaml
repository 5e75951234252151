name: uniform
_target_: flight.samplers.Uniform
unbiased: false  # weight a client by its share of all examples over its chance of being drawn, not by its share of the round's
