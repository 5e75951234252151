"""How a BYOL client takes in the weights that it is sent."""

from flight.errors.types import type_exports
from flight.rules.byol_update import BYOLUpdate, FedEMA, FedU

__all__ = ["BYOLUpdate", "FedEMA", "FedU"]
type_exports(globals())
