experiment: null
method: null
clients: 3
clients_per_round: 2
rounds: 2
seed: 0
non_finite: auto
local:
  epochs: null
  steps: 2
  batch_size: 8
  drop_last: true
  accumulate: 1
  optimizer: sgd
  lr: 0.032
  momentum: 0.9
  weight_decay: 0.0005
  schedule: cosine
  schedule_rounds: 4
  warmup: 0.0
  decay: 1.0
  clip_norm: null
  keep_optimizer: true
  keep_statistics: false
  loop: lightning
  compile: false
evaluate_every: 1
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
progress: true
output: tests/storage/format_1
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
  limit: 48
  test_limit: 20
  size: 8
  channels: null
  cache: null
partition:
  name: iid
  holdout: 0.0
  set_aside: 0.0
model:
  name: byol
  _target_: flight.models.BYOL
  hidden: 4
  out: 2
  predictor: mlp
  stop_gradient: true
  ema: true
  momentum: 0.99
backbone:
  name: cnn
  widths:
  - 2
  - 4
  standardize: true
augment:
  name: gentle
  crop_min: 0.7
  crop_aspect: 1.3333333333333333
  flip: 0.0
  pad: 0
  pad_probability: 1.0
  rotation: 15.0
  jitter: 0.0
  brightness: 0.0
  contrast: 0.0
  saturation: 0.0
  hue: 0.0
  greyscale: 0.0
  blur: 0.0
update:
  name: fedema
  _target_: flight.rules.BYOLUpdate
  encoder: fedema
  predictor: fedema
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
  name: feddyn
  _target_: flight.aggregators.FedDyn
  alpha: 0.01
  size_weighted: false
  eval_model: round_mean
sampler:
  name: clustered_similarity
  _target_: flight.samplers.ClusteredBySimilarity
  distance: angle
  linkage_input: distances
byzantine:
  name: none
