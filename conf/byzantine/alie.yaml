name: alie
_target_: flight.faults.ALIE
clients: 1  # the number of faulty clients, or a list of their ids
scale: 1.5  # the paper's z: the standard deviations that they send below the honest mean; auto derives it
