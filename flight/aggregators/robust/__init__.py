"""Rules that tolerate `f` faulty clients in a round."""

from flight.aggregators.robust.bulyan import Bulyan
from flight.aggregators.robust.coordinatewise import Median, TrimmedMean
from flight.aggregators.robust.krum import Krum, MultiKrum

__all__ = ["Bulyan", "Krum", "Median", "MultiKrum", "TrimmedMean"]
