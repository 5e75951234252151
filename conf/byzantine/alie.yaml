name: alie
_target_: flight.faults.ALIE
clients: 1  # how many are faulty, or a list of their ids
scale: 1.5  # z: standard deviations below the honest mean; or auto
