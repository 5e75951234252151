"""FedRep (Collins et al., 2021)."""

from collections.abc import Callable
from typing import Any

from lightning import LightningModule

from flight.core import LocalTraining, Visit
from flight.errors import SetupError, check_count
from flight.rules.heads import head_names
from flight.rules.personal import Personal, log_loss, make_private, steps_in, trained_names, training_only


class FedRep(Personal):
    """FedRep (Collins et al., 2021), in which each client keeps its head and trains it apart from the shared layers.

    A visit first trains only the head, and then only the rest, for the visit's budget.

    Args:
        head: The path of the layer that stays with the client, as `named_modules` spells it.
        head_epochs: The number of passes over the client's data in the head's phase.
    """

    fastest_loop = "lean"

    def __init__(self, head: str = "head", head_epochs: int = 10) -> None:
        check_count("personal.head_epochs", head_epochs)
        self.head = head
        self.head_epochs = head_epochs

    def prepare(self, model: LightningModule) -> None:
        super().prepare(model)
        if trained_names(model) <= head_names(model, self.head):
            raise SetupError(
                f"personal.head={self.head} holds all that {type(model).__name__} trains, so FedRep has no "
                "representation to learn. Name a smaller head, or use aggregator=local."
            )
        make_private(model, [self.head])

    def extra_steps(self, data: Any, local: LocalTraining) -> int:
        return steps_in(self.head_epochs, data, local)

    def run_training(self, model: LightningModule, visit: Visit, train: Callable[[], None]) -> None:
        head = head_names(model, self.head)
        with training_only(model, head):
            log_loss("train/head_loss", visit.train("fedrep", self.head_epochs), visit)
        with training_only(model, trained_names(model) - head):
            train()

    def adapt(self, model: LightningModule, visit: Visit) -> None:
        with training_only(model, head_names(model, self.head)):
            visit.train("fedrep", self.head_epochs, scheduled=False)
