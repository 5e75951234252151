# wandb sweep --project flight examples/wandb_sweep.yaml, then start the agents that it names.
# It optimises a validation score, so the test set chooses nothing.
program: flight
command:
  - ${program}
  - train
  - experiment=feddyn_small
  - partition.holdout=0.2
  - ${args_no_hyphens}
method: grid
metric:
  name: val/top1
  goal: maximize
parameters:
  aggregator.alpha:
    values: [0.001, 0.01, 0.1]
  local.lr:
    values: [0.02, 0.05, 0.1]
