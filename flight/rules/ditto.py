"""Ditto (Li et al., 2021)."""

from collections.abc import Callable
from typing import Any

from lightning import LightningModule

from flight.core import ClientRule, LocalTraining, Plan, Visit
from flight.core.proximal import Pull
from flight.errors import check_count, check_range
from flight.rules.copies import Copy, bytes_to_keep, worth_keeping
from flight.rules.personal import Personal, log_loss, steps_in

STATE = "ditto"  # in a client's state: its personal model


class Ditto(Personal):
    """Ditto (Li et al., 2021), in which each client trains a model of its own beside the shared one.

    The shared model trains as usual. The client is scored with its own model v, which starts as the model that it
    first receives. Until then it is scored with the global one.

    Args:
        strength: The strength of the pull on v towards the weights θ that the server sent. strength · (v − θ) is
            added to the gradient of v.
        epochs: The number of passes over the client's data for v. By default v has the visit's budget.
    """

    fastest_loop = "lean"

    def __init__(self, strength: float = 1.0, epochs: int | None = None) -> None:
        check_range("personal.strength", strength, 0)
        if epochs is not None:
            check_count("personal.epochs", epochs)
        self.strength = strength
        self.epochs = epochs

    def state_bytes(self, plan: Plan) -> int:
        return bytes_to_keep(plan.model)

    def extra_steps(self, data: Any, local: LocalTraining) -> int:
        return steps_in(self.epochs, data, local)

    def run_training(self, model: LightningModule, visit: Visit, train: Callable[[], None]) -> None:
        received = Copy.of(model)
        train()  # first, so that nothing which v's training leaves on the module can reach it
        trained = Copy.of(model)
        (Copy(**visit.state[STATE]) if STATE in visit.state else received).load_into(model)
        log_loss("train/personal_loss", self._train(model, visit, scheduled=True), visit)
        tensors, extra = Copy.of(model)
        visit.state[STATE] = {"tensors": worth_keeping(tensors, received.tensors, model), "extra": extra}
        trained.load_into(model)

    def personalize(self, model: LightningModule, visit: Visit) -> None:
        if STATE in visit.state:
            Copy(**visit.state[STATE]).load_into(model)

    def adapt(self, model: LightningModule, visit: Visit) -> None:
        self._train(model, visit, scheduled=False)

    def _train(self, model: LightningModule, visit: Visit, scheduled: bool) -> dict[str, float]:
        pulled = _Pulled(Pull("ditto", self.strength, visit.weights.flat, model, visit))
        return visit.train("ditto", self.epochs, [pulled] if self.strength else [], scheduled)


class _Pulled(ClientRule):
    def __init__(self, pull: Pull) -> None:
        self.pull = pull

    def adjust_gradients(self, model: LightningModule, visit: Visit) -> None:
        self.pull.add_to_gradients(model, visit)
