name: label_flip
_target_: flight.faults.LabelFlip
clients: 1  # the number of faulty clients, or a list of their ids
classes: null  # label y becomes classes - 1 - y; null is the model's count
