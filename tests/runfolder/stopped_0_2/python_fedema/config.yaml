model:
  augment:
    crop_min: 0.08
    crop_aspect: 1.3333333333333333
    flip: 0.5
    pad: 0
    pad_probability: 1.0
    rotation: 0.0
    jitter: 0.8
    brightness: 0.8
    contrast: 0.8
    saturation: 0.8
    hue: 0.2
    greyscale: 0.2
    blur: 0.0
  make_optimizer:
    name: sgd
    lr: 0.032
    momentum: 0.9
    weight_decay: 0.0005
  stop_gradient: true
  ema: true
  momentum: 0.99
  target_is_shared: false
  name: BYOL
  layers: 4a3dcee41c8c1cbf
  optimizer:
    name: SGD
    lr: 0.032
    momentum: 0.9
    dampening: 0
    weight_decay: 0.0005
    nesterov: false
    maximize: false
    foreach: null
    differentiable: false
    fused: null
aggregator:
  name: FedAvg
sampler:
  unbiased: false
  name: Uniform
rules:
  '0':
    scaler: null
    tau: null
    divergence: drift
    norm: conv_mean
    selective: true
    name: FedEMA
callbacks: {}
clients: 3
clients_per_round: 3
local:
  epochs: null
  steps: null
  batch_size: 4
  drop_last: true
  accumulate: 1
  loop: lean
  schedule: constant
  schedule_rounds: null
  warmup: 0.0
  decay: 1.0
  clip_norm: null
  keep_optimizer: false
  keep_statistics: false
  compile: false
  lanes: null
  stack: null
  count: null
  collate_fn: null
  loader_workers: null
  callbacks: null
precision: 32-true
non_finite: auto
evaluate_every: 1
early_stopping_every: null
workers: 1
accelerator: cpu
threads: 1
deterministic: true
rounds: 6
seed: 0
