# Each site in the data becomes one client.
name: natural
holdout: 0.0  # fraction of its images that each client keeps for validation
set_aside: 0.0  # labelled fraction removed before partitioning, for fine-tuning
unseen: null  # clients that take no part and are scored apart: a count, or names such as [oslo]
