"""Runs of aggregator=pooled name its class by this path, so it must stay importable."""

from flight.aggregators.local import Pooled

__all__ = ["Pooled"]
