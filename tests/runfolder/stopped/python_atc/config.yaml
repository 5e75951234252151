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
  classes: 3
  task_name: images
  temperature: 0.5
  label_sets:
  - - 0
    - 1
    - 2
  objective: null
  name: MultiTask
  layers: 1f7777f21cb669c1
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
  other_clients: 29811a542322c240
aggregator:
  assign_rounds: 2
  objectives: null
  objective_order: random
  groups: 1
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
  probe: null
  probe_size: 4
  probe_batch_size: 32
  primary_share: 0.5
  name: ATC
sampler:
  unbiased: false
  name: Uniform
rules: {}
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
  keep_statistics: true
  compile: false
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
