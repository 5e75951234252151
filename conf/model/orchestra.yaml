defaults:
  - /recipe/self_supervised@_global_
  - /recipe/orchestra@_global_
  - _self_
name: orchestra
_target_: flight.models.Orchestra
hidden: null  # the hidden width of the heads on the backbone; null is 256, or the published width on a ResNet
out: null  # the heads' output width; null is 64, or the published width on a ResNet
temperature: 0.1  # the temperature of the loss, and of the server's clustering
momentum: 0.996  # the share of itself that the target keeps at each step
clusters: 128  # the server's centroids; keep it below local_clusters times the clients in a round
local_clusters: 16  # the centroids that a client sends
memory: 128  # the number of its last embeddings from which a client forms its centroids
cluster_steps: 500  # the steps of the server's clustering in each round
rotation: true  # add the loss of telling how a third view was turned
