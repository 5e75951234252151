"""Rules that turn a round's updates into the next weights."""

from flight.aggregators.atc import ATC
from flight.aggregators.fedavg import FedAvg
from flight.aggregators.feddyn import FedDyn
from flight.aggregators.fedopt import FedAdam, FedAvgM
from flight.aggregators.fedprox import FedProx, FedProxClient
from flight.aggregators.local import Local
from flight.aggregators.mean import RunningMean
from flight.aggregators.robust import Bulyan, Krum, Median, MultiKrum, TrimmedMean
from flight.errors.types import type_exports

__all__ = [
    "ATC",
    "Bulyan",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedDyn",
    "FedProx",
    "FedProxClient",
    "Krum",
    "Local",
    "Median",
    "MultiKrum",
    "RunningMean",
    "TrimmedMean",
]
type_exports(globals())
