name: centered_clipping
_target_: own_aggregator.CenteredClipping  # found because the folder above --config-dir is importable
radius: 1.0  # how far a delta may lie from the last step
