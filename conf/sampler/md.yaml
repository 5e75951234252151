name: md
_target_: flight.samplers.Multinomial
