# Clients have no personal models.
name: null  # off, which a run's identity does not record
