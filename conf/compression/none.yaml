# Clients upload their whole delta.
name: null  # off, which a run's identity does not record
