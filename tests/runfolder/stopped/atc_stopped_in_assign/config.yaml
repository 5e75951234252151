experiment: atc_digits
method: null
clients: 4
clients_per_round: 3
rounds: 6
seed: 0
non_finite: auto
local:
  epochs: null
  steps: 2
  batch_size: 8
  drop_last: false
  accumulate: 1
  optimizer: adamw
  lr: 0.003
  momentum: 0.0
  weight_decay: 0.01
  schedule: linear
  schedule_rounds: null
  warmup: 0.1
  decay: 1.0
  clip_norm: 1.0
  keep_optimizer: true
  keep_statistics: true
  loop: lean
  compile: false
evaluate_every: 6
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
output: tests/storage/stopped/atc_stopped_in_assign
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
  limit: 160
  test_limit: 60
  size: 8
  channels: null
  cache: null
partition:
  name: classes
  per_client: 5
  allow_unused_classes: false
  holdout: 0.0
  set_aside: 0.0
model:
  name: multitask
  _target_: flight.models.MultiTask
  hidden: 4
  out: 2
  temperature: 0.5
  dropout: 0.1
backbone:
  name: cnn
  widths:
  - 3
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
  name: atc
  _target_: flight.aggregators.ATC
  assign_rounds: 4
  objectives: null
  objective_order: cycle
  groups: 2
  assign_steps: null
  assign_batch_size: null
  assign_accumulate: null
  top_k: 2
  inside_weight: 1.0
  outside_weight: 0.0
  weight_by: examples
  contrast_weight: 1.0
  temperature: 1.0
  contrast_cap: 100
  probe_size: 8
  probe_batch_size: 16
  primary_share: 0.5
sampler:
  name: uniform
  _target_: flight.samplers.Uniform
  unbiased: false
byzantine:
  name: none
