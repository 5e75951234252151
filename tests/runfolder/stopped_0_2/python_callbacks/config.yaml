model:
  options:
    class: Namespace
    lr: 0.05
  criterion:
    def: cross_entropy
    '*': null
    label_smoothing: 0.1
  seen: 0
  name: Counting
  layers: acd2e1d476b47d18
  optimizer:
  - - name: Adam
      lr: 0.05
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0
      amsgrad: false
      maximize: false
      foreach: null
      capturable: false
      differentiable: false
      fused: null
      decoupled_weight_decay: false
      initial_lr: 0.05
  - - name: StepLR
      step_size: 1
      gamma: 0.9
      base_lrs:
      - 0.05
      last_epoch: 0
      _step_count: 1
      _is_initial: false
      _get_lr_called_within_step: false
      _last_lr:
      - 0.05
aggregator:
  lr: 0.01
  beta1: 0.9
  beta2: 0.99
  tau: 0.001
  name: FedAdam
sampler:
  unbiased: false
  name: Uniform
rules: {}
callbacks:
  '0':
    rate: 0.99
    name: Damping
  '1':
    rate: 0.9
    name: Damping
  '2':
    name: Tires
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
