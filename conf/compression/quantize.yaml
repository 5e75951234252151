name: quantize
_target_: flight.compression.Quantize
bits: 8  # the bits for each value, from 1 to 16
