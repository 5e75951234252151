"""Ways to choose a round's clients and their aggregation weights."""

from flight.samplers.clustered import ClusteredBySimilarity, ClusteredBySize
from flight.samplers.multinomial import Multinomial
from flight.samplers.uniform import Uniform

__all__ = ["ClusteredBySimilarity", "ClusteredBySize", "Multinomial", "Uniform"]
