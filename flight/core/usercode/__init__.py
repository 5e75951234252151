"""Looks into the user's own code for values that would make a result depend on workers or restarts."""
