name: bulyan
_target_: flight.aggregators.Bulyan
f: 1  # faulty clients to tolerate; a round needs 4f + 3 clients
variant: paper  # or fedml
