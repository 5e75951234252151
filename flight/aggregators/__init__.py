"""Rules that turn a round's updates into the next weights."""

from flight.aggregators.fedavg import FedAvg
from flight.aggregators.local import Local
from flight.aggregators.mean import RunningMean

__all__ = ["FedAvg", "Local", "RunningMean"]
