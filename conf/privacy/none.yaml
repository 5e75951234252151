# There is no differential privacy.
name: null  # off, which a run's identity does not record
