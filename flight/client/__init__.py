"""A client's visit: its module is loaded, trained under one of the loops, and read back. Not public."""
