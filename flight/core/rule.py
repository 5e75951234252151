"""The client's half of a method."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning import LightningModule
from torch import Tensor, nn

from flight.core.describe import Described
from flight.core.local import LocalTraining
from flight.core.round import Round
from flight.core.run import Plan
from flight.core.visit import Visit
from flight.errors import SetupError

ADDED = "added_layers"  # the submodule that holds what rules add to a module


class ClientRule(Described):
    """Changes how a client trains without touching its module, so that it serves any module.

    Each worker holds a copy of the rule and visits many clients with it. Keep settings on `self`, a visit's
    working values in `visit.scratch`, and whatever must outlive the visit in `visit.state`.

    A rule may set `fastest_loop` to "lean" or "graph", as a module may. "graph" promises that `adjust_gradients`
    reads only the module, `visit.buffer`s and values that are the same in all visits or given to `visit.vary`.
    """

    #: True if `adjust_gradients` also treats each element on its own, so that it can serve a stack of clients.
    elementwise = False

    @property
    def personalizes(self) -> bool:
        return overrides(self, ClientRule, "personalize")

    def prepare(self, model: LightningModule) -> None:
        """Check or configure flight's copy of a module, before anything is read from it."""

    def added_layers(self, model: LightningModule, clients: int) -> dict[str, nn.Module]:
        """New layers for `model.added_layers`, by name, which are trained and shared with the module.

        They serve training alone, so a saved model loads without them. Their first weights follow from the seed.
        """
        return {}

    def setup(self, plan: Plan) -> None:
        """Refuse, with a SetupError, a run that this rule cannot serve."""

    def state_bytes(self, plan: Plan) -> int:
        """Roughly what this rule keeps per client, for the check of disk space."""
        return 0

    def extra_steps(self, data: Any, local: LocalTraining) -> int:
        """The optimiser steps that `run_training` adds to a visit on these data, for a simulated clock."""
        return 0

    def on_receive(self, model: LightningModule, visit: Visit) -> None:
        """The model holds the weights sent and the client's own tensors; training has not begun."""

    def run_training(self, model: LightningModule, visit: Visit, train: Callable[[], None]) -> None:
        """Call `train` for the visit's own training. Phases before or after it come from `visit.train`."""
        train()

    def watches(self, model: LightningModule) -> Sequence[nn.Module]:
        """The layers whose calls in each training step `extra_loss` finds in `visit.calls`."""
        return ()

    def on_batch(self, batch: Any, visit: Visit) -> Any:
        """Return the batch to train on. Do not change the given one in place."""
        return batch

    def extra_loss(self, model: LightningModule, batch: Any, visit: Visit) -> Tensor | None:
        """A term that joins the step's loss before the backward pass. It stays out of `train/loss`."""
        return None

    def adjust_gradients(self, model: LightningModule, visit: Visit) -> None:
        """Once per optimiser step, after unscaling and before clipping, with autograd off."""

    def on_send(self, model: LightningModule, visit: Visit) -> None:
        """Training is over; the delta is taken after this."""

    def after_aggregate(self, state: dict[str, Any], client: int, round: Round) -> dict[str, float] | None:
        """On the server, for each accepted client, once `round.weights` are the new ones.

        Changes to `state` are kept, and the numbers returned are logged for the client.
        """
        return None

    def personalize(self, model: LightningModule, visit: Visit) -> None:
        """Change a client's model before it is scored or handed out. Training never sees the change."""

    def adapt(self, model: LightningModule, visit: Visit) -> None:
        """The same for a client that never trains: it has the global weights, `visit.data` and no state."""
        self.personalize(model, visit)

    def on_query(self, model: LightningModule, visit: Visit) -> Any:
        """Answer `Round.query`, in evaluation mode and with autograd off. No change is kept."""
        raise NotImplementedError(f"{type(self).__name__} was queried, but has no on_query.")


def overrides(instance: object, base: type, hook: str) -> bool:
    """Whether an object has its own version of a base class's hook."""
    method = getattr(instance, hook)
    return getattr(method, "__func__", method) is not getattr(base, hook)


def check_single(rule: ClientRule, plan: Plan, kind: type, choices: str) -> None:
    """For a kind of rule of which two would overwrite each other's values."""
    if sum(isinstance(other, kind) for other in plan.rules) > 1:
        raise SetupError(f"{type(rule).__name__} is given beside another of its kind. Use either {choices}.")
