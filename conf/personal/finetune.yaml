name: finetune
_target_: flight.rules.FineTune
epochs: 1  # the passes over a client's training data, before it is scored
head: null  # the only layer that is tuned; null is all
