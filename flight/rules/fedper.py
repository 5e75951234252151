"""FedPer (Arivazhagan et al., 2019)."""

from lightning import LightningModule

from flight.core import Visit
from flight.rules.heads import head_names
from flight.rules.personal import Personal, make_private, train_private


class FedPer(Personal):
    """FedPer (Arivazhagan et al., 2019), in which each client keeps its head and trains it with the shared layers.

    Args:
        head: The path of the layer that stays with the client, as `named_modules` spells it.
    """

    fastest_loop = "graph"

    def __init__(self, head: str = "head") -> None:
        self.head = head

    def prepare(self, model: LightningModule) -> None:
        super().prepare(model)
        head_names(model, self.head)
        make_private(model, [self.head])

    def adapt(self, model: LightningModule, visit: Visit) -> None:
        train_private(model, visit)
