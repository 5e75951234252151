# Later entries win: these defaults, then each group's, then the experiment, the method and the command line.
defaults:
  - _self_
  - data: digits
  - partition: iid
  - model: byol
  - backbone: cnn
  - augment: auto
  - update: replace
  - aggregator: fedavg
  - sampler: uniform
  - byzantine: none
  - personal: none
  - conditions: none
  - compression: none
  - privacy: none
  - recipe: null  # a method's published local training, where its model's file does not bring it
  - experiment: null
  - method: null

# rules: [a, b] and callbacks: [c, d] add any number of the files in those two folders, in that order.

clients: null  # null is 5, or under partition=natural one for each site
clients_per_round: null  # a count, or a fraction such as 0.1; null is all
labelled: null  # the fraction of each client's labels that a classifier trains on, such as 0.1; null is all
rounds: 100
seed: 0
non_finite: auto  # stop or exclude; auto excludes only under simulated faults
send_frozen: null  # false leaves parameters that need no gradient unsent; null is true
init: null  # a run's folder: start from its backbone, with its architecture and normalisation

backbone:  # for every choice of backbone
  weights: null  # start from the state_dict in this .safetensors, .pt or .pth file
  freeze: null  # true keeps its weights and statistics, so that only the head learns

local:  # self-supervised models bring other defaults: see recipe/
  epochs: 1
  steps: null  # optimiser steps, instead of epochs
  batch_size: 50
  drop_last: false
  accumulate: 1
  optimizer: sgd  # sgd, adam or adamw
  lr: 0.05
  momentum: 0.0  # SGD's
  weight_decay: 0.0
  schedule: constant  # constant, cosine, linear or exponential
  schedule_rounds: null  # null is the `rounds` with which the run first starts
  warmup: 0.0  # the rising share of a linear schedule
  decay: 1.0  # the factor per round of an exponential schedule
  clip_norm: null
  keep_optimizer: false  # keep each client's optimiser state between its visits
  keep_statistics: false  # keep BatchNorm's running statistics with each client
  loop: auto  # lean where that is safe, else lightning; or graph, for a GPU. All give the same bits
  compile: false  # compile the loss and the augmentation
  count: null  # run lets a module's own epochs, steps and schedulers count over all rounds; null is visit
  lanes: null  # clients that the graph loop trains side by side; null follows from the GPU's free memory
  stack: null  # train this many small clients as one batched computation

evaluate_every: 1  # the first and the last round are always evaluated
evaluate: []  # protocols to run after training: knn, linear, finetune
knn:
  enabled: null  # null is on for self-supervised models, if there are labels
  k: 200
  temperature: 0.1
  layer: backbone  # or projector
early_stopping:
  patience: null  # evaluations without improvement; null never stops
  monitor: val/top1  # needs partition.holdout
  min_delta: 0.0
  mode: null  # max or min; null follows the metric's name
save:
  every: 10  # rounds between saved encoders; null saves none
  predictor: false

workers: 1
threads: 1  # for each worker
accelerator: auto  # auto, cpu, gpu, cuda or mps
precision: 32-true  # or bf16-mixed, 16-mixed
deterministic: true  # on CUDA, ask for repeatable kernels
cache_mb: 512  # client state held in memory
progress: true
output: null  # the run folder, or with -m the folder above the runs; null is under runs/
wandb:
  mode: auto  # online if logged in, else offline; or online, offline, disabled
  project: flight
  entity: null
  group: null  # null groups the seeds of an experiment
  name: null
  tags: []
  artifact: false  # log the final weights
