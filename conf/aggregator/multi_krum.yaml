name: multi_krum
_target_: flight.aggregators.MultiKrum
f: 1  # faulty clients to tolerate; a round needs 2f + 3 clients
keep: null  # updates to average; null is all but f
