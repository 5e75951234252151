# The shares of the classes are drawn from a Dirichlet distribution.
name: dirichlet
alpha: 0.1  # the distribution's concentration; smaller makes clients differ more
min_size: 10  # fewest images on a client, its hold-out included; not used with sizes
sizes: null  # each client's number of images, as a list or as equal; null lets the draw decide
holdout: 0.0  # fraction of its images that each client keeps for validation
set_aside: 0.0  # labelled fraction removed before partitioning, for fine-tuning
unseen: null  # clients that take no part and are scored apart: a count, or names such as [oslo]
