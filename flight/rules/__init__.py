"""How a BYOL client takes in the weights that it is sent."""

from flight.rules.byol_update import BYOLUpdate, FedEMA, FedU

__all__ = ["BYOLUpdate", "FedEMA", "FedU"]
