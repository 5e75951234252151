# Later entries win: these defaults, then each group's, then the experiment, the method and the command line.
defaults:
  - _self_
  - data: digits  # the data set
  - partition: iid  # how the data is dealt to the clients
  - model: byol  # the loss and the heads
  - backbone: cnn  # the network that turns an image into features
  - augment: auto  # the random changes to training images
  - update: replace  # how a client takes in the weights that it receives
  - aggregator: fedavg  # how the server combines the clients' updates
  - sampler: uniform  # how the server draws each round's clients
  - byzantine: none  # a simulated fault or attack on some clients
  - personal: none  # how each client gets a model of its own
  - conditions: none  # clients that drop out or are slow
  - compression: none  # how uploads are compressed
  - privacy: none  # differential privacy
  - recipe: null  # a method's published local training, where its model's file does not bring it
  - experiment: null  # a preset for the data, the clients and the training
  - method: null  # a preset for the parts that make up a named method

# rules: [a, b] and callbacks: [c, d] add any number of the files in those two folders, in that order.

# The experiment
clients: null  # the number of clients; null is 5, or under partition=natural one for each site
clients_per_round: null  # the clients that train in a round, as a count or a fraction such as 0.1; null is all
labelled: null  # the fraction of each client's labels that a classifier trains on, such as 0.1; null is all
rounds: 100  # the number of rounds to train for
seed: 0  # the seed of the partition, the first weights, and every random draw in training
non_finite: auto  # what an update with NaN or infinity does: stop or exclude; auto excludes only under simulated faults
send_frozen: null  # false leaves parameters that need no gradient unsent; null is true
init: null  # a run's folder: start from its backbone, with its architecture and normalisation

# Every backbone: these hold beside the settings of the backbone that you choose.
backbone:
  weights: null  # a .safetensors, .pt or .pth file with a state_dict to start from
  freeze: null  # true keeps its weights and statistics, so that only the head learns

# Local training: these say how a client trains in one visit. Self-supervised and text models bring a recipe of other
# defaults.
local:
  epochs: 1  # the passes over a client's data in one visit
  steps: null  # a number of optimiser steps in one visit, instead of epochs
  batch_size: 50  # the examples in a batch
  drop_last: false  # drop an epoch's last batch if it is short
  accumulate: 1  # the batches whose gradients are accumulated for one optimiser step
  optimizer: sgd  # the clients' optimiser: sgd, adam or adamw
  lr: 0.05  # the clients' learning rate, before the schedule scales it
  momentum: 0.0  # the momentum of sgd; the other optimisers ignore it
  weight_decay: 0.0  # the weight decay of all trained parameters
  schedule: constant  # how the learning rate changes over the run: constant, cosine, linear or exponential
  schedule_rounds: null  # the schedule's length in rounds; null is the `rounds` with which the run first starts
  warmup: 0.0  # the share of all steps over which a linear schedule rises
  decay: 1.0  # the factor by which an exponential schedule multiplies the rate in each round
  clip_norm: null  # the largest norm of the gradient; null does not clip
  keep_optimizer: false  # keep each client's optimiser state between its visits
  keep_statistics: false  # keep BatchNorm's running statistics with each client
  loop: auto  # the training loop: lightning, lean, or graph for a GPU, with the same bits; auto is lean where that is safe
  compile: false  # compile the loss and the augmentation
  count: null  # with `run`, a module's own epochs, steps and schedulers count over all rounds; null is `visit`
  lanes: null  # the clients that the graph loop trains side by side; null follows from the GPU's free memory
  stack: null  # train this many small clients as one batched computation; null trains them one by one

# Scores and saved encoders
evaluate_every: 1  # the rounds between scores; the first and the last round are always scored
evaluate: []  # the protocols of `flight evaluate` to run after training: any of knn, linear and finetune
knn:
  enabled: null  # score the encoder by its nearest neighbours; null is on for self-supervised models, if there are labels
  k: 200  # the neighbours that vote
  temperature: 0.1  # each neighbour votes with the weight exp(cosine similarity / temperature)
  layer: backbone  # whose features are compared: backbone or projector
early_stopping:
  patience: null  # the evaluations in a row without improvement that end the run; null never stops early
  monitor: val/top1  # the validation metric to watch, which needs partition.holdout
  min_delta: 0.0  # an improvement must beat the best value by more than this
  mode: null  # max if more is better, or min; null follows the metric's name
save:
  every: 10  # the rounds between saved encoders; null saves none
  predictor: false  # save the predictor with each encoder

# The machine and the output
workers: 1  # the processes that share a round's clients; their number changes no result
threads: 1  # the CPU threads of each worker; results depend on it by rounding
accelerator: auto  # where to train: cpu, gpu, cuda or mps; auto is CUDA if there is any, else the CPU
precision: 32-true  # the precision of training: 32-true, bf16-mixed or 16-mixed
deterministic: true  # on CUDA, ask for repeatable kernels, which are slower
cache_mb: 512  # the megabytes of the clients' state that are held in memory; the rest lies on disk
progress: true  # show a progress bar or, without a terminal, a line for each round
output: null  # the run folder, or with -m the folder above the runs; null is under runs/
wandb:
  mode: auto  # online, offline or disabled; auto obeys W&B's own mode, and is else online if you are logged in
  project: null  # the W&B project; null is W&B's own setting, such as WANDB_PROJECT, or else flight
  entity: null  # the W&B user or team; null is your default one
  group: null  # the W&B group; null is WANDB_RUN_GROUP, or else groups the seeds of an experiment
  name: null  # the run's name in W&B; null is WANDB_NAME, or else the run folder's name
  tags: null  # the run's tags in W&B, such as [paper,ablation]; null is WANDB_TAGS
  artifact: false  # log the final weights as a W&B artifact
