# Each client gets a few classes, and a class is cut evenly among its clients.
name: classes
per_client: 2  # classes on each client
allow_unused_classes: false  # accept that some classes go to no client
holdout: 0.0  # fraction of its images that each client keeps for validation
set_aside: 0.0  # labelled fraction removed before partitioning, for fine-tuning
unseen: null  # clients that take no part and are scored apart: a count, or names such as [oslo]
