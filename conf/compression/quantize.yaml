name: quantize
_target_: flight.compression.Quantize
bits: 8  # for each value, from 1 to 16
