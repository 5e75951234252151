"""Ways to choose a round's clients and their aggregation weights."""

from flight.samplers.uniform import Uniform

__all__ = ["Uniform"]
