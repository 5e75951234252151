# Assign-Then-Contrast. Without groups and top_k, everybody receives the same mean.
name: atc
_target_: flight.aggregators.ATC
assign_rounds: null  # the rest of `rounds` are Contrast; null is half of those with which the run first starts
objectives: null  # a list of those to assign; null is all that the model has
objective_order: random  # drawn each round after the first, or cycle
groups: 1  # clusters in Assign
assign_steps: null  # this and the next two replace local's during Assign
assign_batch_size: null
assign_accumulate: null
top_k: null  # a circle in Contrast, the client included: a number, one per client or one per task; null is all
inside_weight: 1.0  # for updates from a client's circle
outside_weight: 0.0  # for the others
weight_by: examples  # those processed in the round; or size, or sampler
contrast_weight: 1.0  # 0 does without the contrastive loss, the probe set and the reports
temperature: 1.0
contrast_cap: 100  # most positives, and most negatives
probe_size: 256  # items in the synthetic set, or the smallest client's size
probe_batch_size: 32  # items in each step's contrastive loss
primary_share: 0.5  # the part of a synthetic item that comes from one client
