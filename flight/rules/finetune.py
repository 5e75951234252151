"""Local fine-tuning of the global model."""

from lightning import LightningModule

from flight.core import Visit
from flight.errors import check_count
from flight.rules.heads import head_names
from flight.rules.personal import Personal, trained_names, training_only


class FineTune(Personal):
    """Scores each client with a copy of the global model that it has trained further on its own data.

    Federated training is unchanged. The copy trains at the module's own learning rate, since a schedule may have
    reached zero.

    Args:
        epochs: The number of passes over the client's training data.
        head: The path of the only layer to train, as `named_modules` spells it. By default all layers train.
    """

    fastest_loop = "graph"

    def __init__(self, epochs: int = 1, head: str | None = None) -> None:
        check_count("personal.epochs", epochs)
        self.epochs = epochs
        self.head = head

    def prepare(self, model: LightningModule) -> None:
        super().prepare(model)
        self._tuned(model)

    def personalize(self, model: LightningModule, visit: Visit) -> None:
        with training_only(model, self._tuned(model)):
            visit.train("finetune", self.epochs, scheduled=False)

    def _tuned(self, model: LightningModule) -> set[str]:
        return trained_names(model) if self.head is None else head_names(model, self.head)
