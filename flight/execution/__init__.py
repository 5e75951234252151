"""One client's visit, and running many of them in this process or over torch.distributed. Not public."""
