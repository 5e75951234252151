name: scaffold
_target_: flight.aggregators.Scaffold
lr: 1.0  # the server's learning rate
size_weighted: false  # weight the clients by size, as FedAvg does
