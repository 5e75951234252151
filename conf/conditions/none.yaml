# Every drawn client trains and reports in time.
name: null  # off, which a run's identity does not record
