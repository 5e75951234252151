defaults:
  - /recipe/self_supervised@_global_
  - /recipe/orchestra@_global_
  - _self_
name: orchestra
_target_: flight.models.Orchestra
hidden: null  # null is 256, or the published width on a ResNet
out: null  # null is 64, or the published width on a ResNet
temperature: 0.1
momentum: 0.996  # the share of itself that the target keeps at each step
clusters: 128  # the server's centroids; keep it below local_clusters times the clients in a round
local_clusters: 16  # the centroids that a client sends
memory: 128  # it forms them from so many of its last embeddings
cluster_steps: 500  # of the server's clustering in each round
rotation: true  # also tell how a third view was turned
