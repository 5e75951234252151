name: feddyn
_target_: flight.aggregators.FedDyn
alpha: 0.01  # strength of the clients' penalty
size_weighted: false  # weight the clients' losses by size, as the authors' code does
eval_model: round_mean  # what is scored and saved: round_mean, all_mean or server
