# MOON: keeps the head's input near the global model's, and away from that of the client's last model.
_target_: flight.rules.Moon
mu: 1.0  # weight of the contrastive term
temperature: 0.5  # divides the cosines
head: head  # the layer whose input is compared
