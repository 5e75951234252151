name: uniform
_target_: flight.samplers.Uniform
unbiased: false  # weight by share of all examples over the chance of being drawn
