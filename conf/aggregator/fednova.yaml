name: fednova
_target_: flight.aggregators.FedNova
