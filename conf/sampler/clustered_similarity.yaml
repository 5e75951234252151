name: clustered_similarity
_target_: flight.samplers.ClusteredBySimilarity
distance: angle  # between the clients' latest updates: angle, l2 or l1
linkage_input: distances  # or rows, as in the authors' code
