name: trimmed_mean
_target_: flight.aggregators.TrimmedMean
f: 1  # values cut from each end; a round needs 2f + 1 clients
