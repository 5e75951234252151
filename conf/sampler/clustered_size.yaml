name: clustered_size
_target_: flight.samplers.ClusteredBySize
