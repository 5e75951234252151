name: supervised
_target_: flight.models.Supervised
private_head: false  # each client keeps a head of its own
