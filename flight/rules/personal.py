"""What the personalising rules have in common."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from lightning import LightningModule
from torch import nn

from flight.core import ClientRule, LocalTraining, Plan, Visit
from flight.core.contracts import traits
from flight.core.rule import check_single
from flight.errors import SetupError


class Personal(ClientRule):
    """Gives each client a model of its own, beside a shared one. A run takes one such rule."""

    def prepare(self, model: LightningModule) -> None:
        if not traits(model).uses_labels:
            raise SetupError(
                f"{type(self).__name__} personalises a model that learns from labels, and {type(model).__name__} "
                "reads none. Use model=supervised or personal=none. To keep only BatchNorm's statistics with the "
                "clients, set local.keep_statistics=true."
            )

    def setup(self, plan: Plan) -> None:
        names = dict.fromkeys(type(rule).__name__ for rule in plan.rules if isinstance(rule, Personal))
        check_single(self, plan, Personal, " or ".join(names) if len(names) > 1 else "one of them")
        if plan.aggregator.per_client:
            raise SetupError(
                f"{type(plan.aggregator).__name__} has no global model for {type(self).__name__} to personalise. "
                "Use another aggregator, or personal=none."
            )


def make_private(model: Any, paths: Iterable[str]) -> None:
    """Add to the module's `private_modules`."""
    own = traits(model).private_modules
    try:
        model.private_modules = tuple(dict.fromkeys([*([own] if isinstance(own, str) else own), *paths]))
    except AttributeError:
        raise SetupError(
            f"{type(model).__name__}.private_modules cannot be set, and a personal rule adds to it. "
            "Make it a plain attribute."
        ) from None


@contextmanager
def training_only(model: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Freeze all other parameters. Without a gradient they get no weight decay or momentum either."""
    others = [each for name, each in model.named_parameters() if each.requires_grad and name not in names]
    for parameter in others:
        parameter.requires_grad_(False)
        parameter.grad = None
    try:
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_(True)


def trained_names(model: nn.Module) -> set[str]:
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def train_private(model: nn.Module, visit: Visit) -> None:
    """Fit the tensors that were not sent, for one visit's budget and at the module's own rate."""
    if private := trained_names(model) - visit.weights.keys():
        with training_only(model, private):
            visit.train("adapt", scheduled=False)
    else:  # an optimiser needs parameters, even where only running statistics are to change
        visit.train("adapt", rules=[_Still()], scheduled=False)


def steps_in(epochs: int | None, data: Any, local: LocalTraining) -> int:
    """The optimiser steps of `visit.train` for so many epochs."""
    return (local if epochs is None else replace(local, epochs=epochs, steps=None)).planned_steps(data)


def log_loss(name: str, metrics: dict[str, float], visit: Visit) -> None:
    """Report the loss of a further phase, apart from the visit's own."""
    if "train/loss" in metrics:
        visit.log(name, metrics["train/loss"])


class _Still(ClientRule):
    def adjust_gradients(self, model: LightningModule, visit: Visit) -> None:
        model.zero_grad()
