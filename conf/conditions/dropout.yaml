name: dropout
_target_: flight.conditions.Conditions
dropout: 0.1  # the chance that a drawn client is lost
step_seconds: 1.0  # simulated time of one optimiser step, or a list with one for each client
spread: 0.0  # a client's time is multiplied by exp(spread * x), with x standard normal
deadline: null  # simulated seconds that the server waits in a round
late: drop  # or partial: a late client takes the steps that fit
