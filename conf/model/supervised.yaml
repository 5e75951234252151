name: supervised
_target_: flight.models.Supervised
private_head: false  # each client keeps a head of its own
class_weights: null  # balanced: weigh each class by the inverse of its share of the client's labels
