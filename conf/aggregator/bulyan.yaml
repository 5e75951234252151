name: bulyan
_target_: flight.aggregators.Bulyan
f: 1  # faulty clients to tolerate; a round needs 4f + 3 clients
variant: paper  # whose version of the rule is used: paper or fedml
