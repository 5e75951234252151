"""Ways to choose a round's clients and their aggregation weights."""

from flight.errors.types import type_exports
from flight.samplers.clustered import ClusteredBySimilarity, ClusteredBySize
from flight.samplers.multinomial import Multinomial
from flight.samplers.poisson import Poisson
from flight.samplers.uniform import Uniform

__all__ = ["ClusteredBySimilarity", "ClusteredBySize", "Multinomial", "Poisson", "Uniform"]
type_exports(globals())
