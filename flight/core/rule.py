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
    """Changes how a client trains without touching its module, so that one rule serves any module.

    Subclass it, override the hooks that you need, and pass an instance in `Federation(rules=[...])`, or return it
    from a callback's `rules`. The hooks are listed in the order in which they are called.

    Each worker holds a copy of the rule and visits many clients with it. So keep only settings on `self`. Put a
    visit's working values in `visit.scratch`, and whatever must last until the client's next visit in `visit.state`.

    A rule may allow a faster training loop by setting `fastest_loop` to "lean" or "graph" in its own class, as a
    module may. "graph" promises that `adjust_gradients` reads only the module, the tensors from `visit.buffer`, and
    values that are the same in all visits or were given to `visit.vary`.

    Attributes:
        elementwise: Set it to True if `adjust_gradients` also treats each element of a tensor on its own, so that it
            can serve a stack of clients under `local.stack`.
    """

    elementwise = False

    @property
    def personalizes(self) -> bool:
        """Whether the rule gives each client a model of its own for scoring, by having a `personalize`."""
        return overrides(self, ClientRule, "personalize")

    def prepare(self, model: LightningModule) -> None:
        """Check or configure a new module. It is called on each module that flight builds, before anything is read.

        It may raise a `SetupError`, freeze parameters or set attributes such as `private_modules`.

        Args:
            model: flight's own copy of the module, or what your function of the client's id returned.
        """

    def added_layers(self, model: LightningModule, clients: int) -> dict[str, nn.Module]:
        """Return new layers to train and share with the module. It is called on each new module, after `prepare`.

        The layers serve training alone, so a saved model also loads without them. Their first weights follow from the
        run's seed.

        Args:
            model: The module that gets the layers.
            clients: The number of clients in the run.

        Returns:
            The layers by name. Later hooks find them in `model.added_layers`.
        """
        return {}

    def setup(self, plan: Plan) -> None:
        """Check the run, and raise a `SetupError` if the rule cannot serve it. It is called before any training.

        It may keep on `self` what follows from the plan alone, since that is the same for every visit.

        Args:
            plan: The run's fixed facts, with an untrained module in `plan.model`.
        """

    def state_bytes(self, plan: Plan) -> int:
        """Return roughly how many bytes the rule keeps in each client's `visit.state`.

        It is called before training, to check that the disk has room.

        Args:
            plan: The run's fixed facts, such as the size of its weights in `plan.initial.nbytes`.
        """
        return 0

    def extra_steps(self, data: Any, local: LocalTraining) -> int:
        """Return how many optimiser steps `run_training` adds to a visit.

        It is called on the server, whenever a simulated clock needs a visit's length. It does not change training.

        Args:
            data: The client's training data.
            local: The visit's budget. `local.planned_steps(data)` gives its steps.
        """
        return 0

    def on_receive(self, model: LightningModule, visit: Visit) -> None:
        """Called at the start of each visit, before training, with autograd off.

        It may change the module's weights, ask for a `visit.buffer`, or change the budget through `visit.local` and
        `visit.limit`.

        Args:
            model: The client's module, which now holds the weights that were sent and the client's own tensors.
            visit: The visit, with what the client kept in `visit.state` and what callbacks sent in `visit.messages`.
        """

    def run_training(self, model: LightningModule, visit: Visit, train: Callable[[], None]) -> None:
        """Enclose the visit's training, to add phases before or after it. It is called once, after `on_receive`.

        It must call `train`. Further phases come from `visit.train`. If several rules have this hook, the first
        encloses the second. It is refused with `local.loop="graph"` and with `local.stack`.

        Args:
            model: The client's module.
            visit: The visit in progress.
            train: A function without arguments that runs the visit's own training, in which all rules act.
        """
        train()

    def watches(self, model: LightningModule) -> Sequence[nn.Module]:
        """Return the layers whose inputs and outputs `extra_loss` needs. It is called before each training step.

        flight records their calls during the step, and `extra_loss` finds them in `visit.calls`.

        Args:
            model: The client's module.
        """
        return ()

    def on_batch(self, batch: Any, visit: Visit) -> Any:
        """Return the batch to train on. It is called for each training batch, before the module sees it.

        Args:
            batch: The batch as the data, or the rule before this one, gave it. Do not change it in place.
            visit: The visit in progress.
        """
        return batch

    def extra_loss(self, model: LightningModule, batch: Any, visit: Visit) -> Tensor | None:
        """Add a term to the loss. It is called after each `training_step`, before the backward pass.

        The term stays out of the metric `train/loss`. The hook is refused with manual optimisation and with
        `local.stack`.

        Args:
            model: The client's module.
            batch: The batch that the step trained on.
            visit: The visit, with this step's calls of the layers that the rule `watches` in `visit.calls`.

        Returns:
            A scalar tensor, or None to add nothing.
        """
        return None

    def adjust_gradients(self, model: LightningModule, visit: Visit) -> None:
        """Change the gradients in place. It is called once before each optimiser step, with autograd off.

        Under mixed precision the gradients are already unscaled, and any clipping comes afterwards.

        Args:
            model: The client's module.
            visit: The visit. `visit.trained_parameters(model)` gives the shared parameters that are about to step.
        """

    def on_send(self, model: LightningModule, visit: Visit) -> None:
        """Called at the end of each visit, after training, with autograd off.

        It may save values in `visit.state`, `visit.log` a metric, `visit.reply` to the server, or change the module's
        weights. The delta is taken afterwards, so it includes such a change.

        Args:
            model: The client's trained module.
            visit: The visit that is ending.
        """

    def after_aggregate(self, state: dict[str, Any], client: int, round: Round) -> dict[str, float] | None:
        """Called on the server for each accepted client, after aggregation and before evaluation.

        Args:
            state: What the client left in `visit.state`. Changes to it are kept for the client's next visit.
            client: The client's id.
            round: The round, whose `weights` are now the new ones.

        Returns:
            Numbers by name, which are logged for this client and as a mean over the clients, or None.
        """
        return None

    def personalize(self, model: LightningModule, visit: Visit) -> None:
        """Change a client's model before it is scored, saved or handed out. Training never sees the change.

        It is called each time that model is needed, in evaluation mode and with autograd off. It may train the model
        with `visit.train`.

        Args:
            model: A module with the evaluated weights and the client's own tensors. Change it in place.
            visit: The client's `data` and `state`. Changes to the state are not kept.
        """

    def adapt(self, model: LightningModule, visit: Visit) -> None:
        """Fit the global model to an unseen client, which is one that never trains. By default it calls `personalize`.

        It is called before each scoring of such a client, and may train the model with `visit.train`.

        Args:
            model: A module with the global weights and untrained private tensors. Change it in place.
            visit: A visit whose `data` is the unseen client's adaptation set, and whose `state` is empty.
        """
        self.personalize(model, visit)

    def on_query(self, model: LightningModule, visit: Visit) -> Any:
        """Answer a callback's question. It is called for `round.query`, `query_before_visit` and `share_out`.

        It runs on a worker, in evaluation mode and with autograd off. No change to the model or the state is kept.

        Args:
            model: The model that is asked, which is the client's, or under `share_out` the global one.
            visit: The client's `data` and `state`, with the callback's message in `visit.messages["query"]`.

        Returns:
            The answer, as plain data or tensors.
        """
        raise NotImplementedError(f"{type(self).__name__} was queried, but has no on_query.")


def overrides(instance: object, base: type, hook: str) -> bool:
    """Whether an object has its own version of a base class's hook."""
    method = getattr(instance, hook)
    return getattr(method, "__func__", method) is not getattr(base, hook)


def check_single(rule: ClientRule, plan: Plan, kind: type, choices: str) -> None:
    """For a kind of rule of which two would overwrite each other's values."""
    if sum(isinstance(other, kind) for other in plan.rules) > 1:
        raise SetupError(f"{type(rule).__name__} is given beside another of its kind. Use either {choices}.")
