name: clustered_similarity
_target_: flight.samplers.ClusteredBySimilarity
distance: angle  # how the clients' latest updates are compared: angle, l2 or l1
linkage_input: distances  # what the tree of clients is built on: distances, or the rows of their matrix, as in the authors' code
