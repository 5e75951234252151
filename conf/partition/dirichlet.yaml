name: dirichlet
alpha: 0.1  # smaller is more skewed
min_size: 10  # fewest images on a client, its hold-out included; not used with sizes
sizes: null  # equal, or a size for each client; null lets the draw decide
holdout: 0.0  # fraction of its images that each client keeps for validation
set_aside: 0.0  # labelled fraction removed before partitioning, for fine-tuning
unseen: null  # clients that take no part and are scored apart: a count, or names such as [oslo]
