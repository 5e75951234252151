name: poisson
_target_: flight.samplers.Poisson
unbiased: false  # weight a client by its share of all examples over its chance of being drawn, not by its share of the round's
