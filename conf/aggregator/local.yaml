name: local
_target_: flight.aggregators.Local
