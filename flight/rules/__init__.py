"""Rules that change how any client trains, or the model with which it is scored."""

from flight.errors.types import type_exports
from flight.rules.byol_update import BYOLUpdate, FedEMA, FedU
from flight.rules.client_id import ClientID
from flight.rules.ditto import Ditto
from flight.rules.fedbn import FedBN
from flight.rules.feddecorr import FedDecorr
from flight.rules.fedper import FedPer
from flight.rules.fedrep import FedRep
from flight.rules.finetune import FineTune
from flight.rules.moon import Moon

__all__ = [
    "BYOLUpdate",
    "ClientID",
    "Ditto",
    "FedBN",
    "FedDecorr",
    "FedEMA",
    "FedPer",
    "FedRep",
    "FedU",
    "FineTune",
    "Moon",
]
type_exports(globals())
