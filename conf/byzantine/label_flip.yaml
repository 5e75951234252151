name: label_flip
_target_: flight.faults.LabelFlip
clients: 1  # how many are faulty, or a list of their ids
classes: null  # label y becomes classes - 1 - y; null is the model's count
