# Assign-Then-Contrast. Without groups and top_k, everybody receives the same mean.
name: atc
_target_: flight.aggregators.ATC
assign_rounds: null  # the rounds of Assign, before Contrast; null is half of the `rounds` with which the run first starts
objectives: null  # a list of the objectives to assign; null is all that the model has
objective_order: random  # random draws an objective in each round after the first, and cycle takes them in turn
groups: 1  # the clusters of clients in Assign
assign_steps: null  # replaces local.steps during Assign; null leaves it
assign_batch_size: null  # replaces local.batch_size during Assign; null leaves it
assign_accumulate: null  # replaces local.accumulate during Assign; null leaves it
top_k: null  # the size of a client's circle in Contrast, itself included: a number, one per client or one per task; null is all
inside_weight: 1.0  # the factor on updates from a client's own cluster or circle
outside_weight: 0.0  # the factor on all other updates
weight_by: examples  # what else an update counts by: examples (processed in the round), size, or sampler
contrast_weight: 1.0  # the weight of the contrastive loss; 0 does without it, the probe set and the reports
temperature: 1.0  # divides the similarities in the contrastive loss
contrast_cap: 100  # the most positives that a client is compared with, and also the most negatives
probe_size: 256  # the items in the synthetic probe set, or the smallest client's size if that is less
probe_batch_size: 32  # the items of the probe set in each step's contrastive loss
primary_share: 0.5  # the part of a synthetic item that comes from one client
