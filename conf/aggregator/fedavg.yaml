name: fedavg
_target_: flight.aggregators.FedAvg
