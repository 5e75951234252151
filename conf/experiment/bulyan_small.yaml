# @package _global_
# Two of 11 clients send -10 times their update, sized for a CPU. Compare with aggregator=fedavg.
defaults:
  - override /data: fashion_mnist
  - override /partition: iid
  - override /model: supervised
  - override /backbone: mlp
  - override /aggregator: bulyan
  - override /byzantine: sign_flip
clients: 11
rounds: 10
aggregator:
  f: 2
byzantine:
  clients: 2
  scale: 10.0
local:
  epochs: 1
  drop_last: true  # a last step on four or five images is noise that a mean of three values keeps
  loop: lean
