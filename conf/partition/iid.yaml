# Images are dealt at random, in parts that differ by at most one image.
name: iid
holdout: 0.0  # fraction of its images that each client keeps for validation
set_aside: 0.0  # labelled fraction removed before partitioning, for fine-tuning
unseen: null  # clients that take no part and are scored apart: a count, or names such as [oslo]
