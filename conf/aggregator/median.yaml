name: median
_target_: flight.aggregators.Median
f: 1  # faulty clients to tolerate; a round needs 2f + 1 clients
