"""Assign-Then-Contrast: personalised federation of clients whose tasks differ."""

from flight.aggregators.atc.aggregator import ATC
from flight.aggregators.atc.mixing import atc_mixing

__all__ = ["ATC", "atc_mixing"]
