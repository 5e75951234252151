"""What Assign-Then-Contrast asks of a model, checked before the first round."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from flight.core import Plan, Weights
from flight.core.contracts import offers, traits
from flight.core.sharing import auxiliary_names, statistics_names, tensors_under
from flight.core.weights import named_tensors
from flight.errors import SetupError, check_choice

OWN_LOSS = "own"  # the one objective of a module that names none but uses no labels

logger = logging.getLogger(__name__)


class HasObjectives(Protocol):
    """It trains on the one of its label-free `objectives` that its attribute `objective` names, else on its task."""

    objectives: Sequence[str]


class SharesInAssign(Protocol):
    """`assign_modules` lists the paths that are shared during Assign alone."""

    assign_modules: Sequence[str]


class Represents(Protocol):
    def represent(self, *columns: Tensor) -> Tensor:
        """What the contrastive loss compares, for some items of the probe set."""


class GivesProbeInputs(Protocol):
    def probe_inputs(self, batch: Any) -> Tensor:
        """The part of a batch that is blended into the synthetic set."""


class CompletesProbe(Protocol):
    def complete_probe(self, items: Tensor) -> Sequence[Tensor]:
        """The probe set's columns, from blended items."""


def assign_weights(plan: Plan) -> Weights:
    """The weights that Assign starts from: the shared ones, and those under `assign_modules`."""
    model = plan.model
    paths = model.assign_modules if offers(model, SharesInAssign) else ()
    extra = tensors_under(model, paths) - auxiliary_names(model)
    if plan.local.keep_statistics:
        extra -= statistics_names(model)
    return Weights.of(model, extra | plan.initial.keys())


def offered_objectives(model: nn.Module) -> list[str]:
    if offers(model, HasObjectives) and model.objectives:
        return list(model.objectives)
    if not traits(model).uses_labels:
        return [OWN_LOSS]
    raise SetupError(
        f"ATC's Assign stage trains without labels, and {type(model).__name__} names no such `objectives`. "
        "Use model=multitask or model=text, or skip the stage with aggregator.assign_rounds=0."
    )


def check_batch_size(model: nn.Module, size: int | None) -> None:
    """Assign's batches have the same lower bound as the task's: on one image, SimCLR's loss is always 0."""
    least = max(traits(model).smallest_batch, 2 if statistics_names(model) else 1)
    if size is not None and size < least:
        raise SetupError(
            f"aggregator.assign_batch_size={size}, but {type(model).__name__} needs batches of at least {least}."
        )


def check_public_probe(model: nn.Module) -> None:
    if offers(model, Represents):
        try:
            inspect.signature(model.represent).bind(None)
        except TypeError:
            raise SetupError(
                f"ATC's probe is one tensor, which {type(model).__name__}.represent cannot take alone. "
                "Leave it out, and the synthetic set is used."
            ) from None


def warn_of_statistics(plan: Plan) -> None:
    """For a run in which the clients' models will drift apart."""
    if statistics_names(plan.model) & plan.initial.keys():
        logger.warning(
            "ATC will average BatchNorm's running statistics over models whose weights differ, which can lower "
            "their scores sharply. local.keep_statistics=true leaves each client its own."
        )


def check_clients(plan: Plan, weights: Weights, objectives: Sequence[str], abilities: Sequence[type]) -> None:
    """Refuse a client whose module lacks one of the tensors, objectives or abilities."""
    for client in range(1 if plan.same_model else plan.clients):
        model = plan.new_model(client) if client else plan.model
        weights.check_fit(named_tensors(model), f"client {client}'s model")
        for objective in objectives:
            check_choice("aggregator.objectives", objective, offered_objectives(model))
        for ability in abilities:
            if not offers(model, ability):
                method = "represent" if ability is Represents else "probe_inputs"
                raise SetupError(
                    f"ATC's contrastive loss needs a method `{method}`, which {type(model).__name__} lacks. "
                    "Use model=multitask or model=text, or do without it: aggregator.contrast_weight=0."
                )
