"""Rules that turn a round's updates into the next weights."""

from flight.aggregators.atc import ATC
from flight.aggregators.fedadagrad import FedAdagrad
from flight.aggregators.fedavg import FedAvg
from flight.aggregators.fedbuff import FedBuff
from flight.aggregators.feddyn import FedDyn
from flight.aggregators.fednova import FedNova
from flight.aggregators.fedopt import FedAdam, FedAvgM
from flight.aggregators.fedprox import FedProx, FedProxClient
from flight.aggregators.fedu2 import FedU2, FedU2Client
from flight.aggregators.fedyogi import FedYogi
from flight.aggregators.ldawa import LDAWA
from flight.aggregators.local import Local
from flight.aggregators.mean import RunningMean
from flight.aggregators.robust import Bulyan, Krum, Median, MultiKrum, TrimmedMean
from flight.aggregators.scaffold import Scaffold
from flight.errors.types import type_exports

__all__ = [
    "ATC",
    "LDAWA",
    "Bulyan",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedDyn",
    "FedNova",
    "FedProx",
    "FedProxClient",
    "FedU2",
    "FedU2Client",
    "FedYogi",
    "Krum",
    "Local",
    "Median",
    "MultiKrum",
    "RunningMean",
    "Scaffold",
    "TrimmedMean",
]
type_exports(globals())
