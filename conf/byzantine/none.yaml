# No client is faulty.
name: none
