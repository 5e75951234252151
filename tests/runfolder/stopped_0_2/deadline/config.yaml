experiment: null
method: null
clients: 8
clients_per_round: 3
labelled: null
rounds: 6
seed: 0
non_finite: auto
send_frozen: null
init: null
backbone:
  name: cnn
  weights: null
  freeze: null
  widths:
  - 3
  - 4
  standardize: true
  norm: null
local:
  epochs: null
  steps: 2
  batch_size: 8
  drop_last: false
  accumulate: 1
  optimizer: sgd
  lr: 0.05
  momentum: 0.0
  weight_decay: 0.0
  schedule: constant
  schedule_rounds: null
  warmup: 0.0
  decay: 1.0
  clip_norm: null
  keep_optimizer: false
  keep_statistics: false
  loop: lean
  compile: false
  lanes: null
  count: null
  stack: null
evaluate_every: 2
evaluate: []
knn:
  enabled: null
  k: 200
  temperature: 0.1
  layer: backbone
early_stopping:
  patience: null
  monitor: val/top1
  min_delta: 0.0
  mode: null
save:
  every: 10
  predictor: false
workers: 1
threads: 1
accelerator: cpu
precision: 32-true
deterministic: true
cache_mb: 512
progress: false
output: stopped/deadline
wandb:
  mode: disabled
  project: flight
  entity: null
  group: null
  name: null
  tags: []
  artifact: false
data:
  name: digits
  limit: 120
  test_limit: 40
  size: 8
  channels: null
  cache: null
partition:
  name: dirichlet
  alpha: 1.0
  min_size: 4
  sizes: null
  holdout: 0.0
  set_aside: 0.0
  unseen: null
model:
  name: supervised
  _target_: flight.models.Supervised
  private_head: false
  class_weights: null
augment:
  name: none
  crop_min: 1.0
  crop_aspect: 1.3333333333333333
  flip: 0.0
  pad: 0
  pad_probability: 1.0
  rotation: 0.0
  jitter: 0.0
  brightness: 0.0
  contrast: 0.0
  saturation: 0.0
  hue: 0.0
  greyscale: 0.0
  blur: 0.0
update:
  name: replace
  _target_: flight.rules.BYOLUpdate
  encoder: online
  predictor: global
  aggregate_encoder: online
  scaler: null
  tau: null
  threshold: 0.4
  encoder_share: 0.0
  predictor_share: 0.0
  divergence: drift
  norm: conv_mean
  selective: null
aggregator:
  name: fednova
  _target_: flight.aggregators.FedNova
sampler:
  name: uniform
  _target_: flight.samplers.Uniform
  unbiased: false
byzantine:
  name: none
personal:
  name: null
conditions:
  name: stragglers
  _target_: flight.conditions.Conditions
  dropout: 0.0
  step_seconds: 1.0
  spread: 1.0
  deadline: 2
  late: partial
compression:
  name: null
privacy:
  name: null
