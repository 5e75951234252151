name: poisson
_target_: flight.samplers.Poisson
unbiased: false  # weight by share of all examples over the chance of being drawn
