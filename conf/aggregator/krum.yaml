name: krum
_target_: flight.aggregators.Krum
f: 1  # faulty clients to tolerate; a round needs 2f + 3 clients
