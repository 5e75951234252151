"""Class weights from each client's own labels."""

from typing import Any

import torch
from torch import Tensor

from flight.core import ClientRule, Visit, seeding
from flight.core.batches import in_order, inputs_and_labels
from flight.core.contracts import HasLabels, offers
from flight.core.readers import speaks_for


class BalanceClasses(ClientRule):
    """Fills the module's `loss_weights` so that the classes of whoever trains it weigh alike."""

    fastest_loop = "graph"
    personalizes = False

    def __init__(self) -> None:
        self._known: dict[int, Tensor] = {}  # as counting may mean reading all of a client's data

    def on_receive(self, model: Any, visit: Visit) -> None:
        assert visit.client is not None
        if visit.client not in self._known:
            self._known[visit.client] = balanced(_labels(visit), model.classes)
        model.loss_weights.copy_(self._known[visit.client])

    def on_send(self, model: Any, visit: Visit) -> None:
        model.loss_weights.fill_(1)  # or they would be stored with the client

    def personalize(self, model: Any, visit: Visit) -> None:
        """Another rule may be about to train the model."""
        self.on_receive(model, visit)

    def adapt(self, model: Any, visit: Visit) -> None:
        model.loss_weights.copy_(balanced(_labels(visit), model.classes))


def balanced(labels: Tensor, classes: int) -> Tensor:
    """Examples / (classes present × examples of the class), and 1 for a class that is absent."""
    counts = torch.bincount(labels[labels >= 0].long(), minlength=classes)[:classes]
    return (counts.sum() / (counts.count_nonzero() * counts)).where(counts > 0, 1)


def _labels(visit: Visit) -> Tensor:
    data = visit.data
    if offers(data, HasLabels) and speaks_for(data, "labels") and isinstance(data.labels, Tensor):
        return data.labels.cpu()
    with seeding.seeded(0):  # its transforms may be random
        batches = in_order(data, visit.local.batch_size, seeding.CPU)
        return torch.cat([torch.as_tensor(inputs_and_labels(batch)[1]).cpu() for batch, _ in batches])
