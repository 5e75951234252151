"""Leaves parameters that need no gradient unsent, or points out that they could be."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from flight.core import Callback, Plan, Round, Update, Weights
from flight.core.sharing import frozen_names
from flight.core.visit import PRIVATE
from flight.core.weights import named_tensors
from flight.errors import SetupError
from flight.server.planning import Modules


class OneBase(Modules):
    """Modules that all begin with client 0's frozen parameters, as they would if the server sent those.

    The parameters belong to the starting point, which is stored once and given to each worker once.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        first = super().__call__(0)
        self._names = frozenset(frozen_names(first))
        self._base = Weights.of(first, () if self.same else self._names)  # a template holds its own

    def __call__(self, client: int) -> LightningModule:
        model = super().__call__(client)
        if self._base:
            self._base.check_fit(tensors := named_tensors(model), f"client {client}'s module")
            for name, value in self._base.items():
                tensors[name].detach().copy_(value)
        return model

    def tensors(self) -> dict[str, Tensor]:
        return {**super().tensors(), **self._base}

    def left_out_of(self, plan: Plan) -> Plan:
        """The plan, with nothing frozen among the weights that are sent."""
        if not self._names:
            warnings.warn(
                f"send_frozen=False has no effect: {type(plan.model).__name__} shares no frozen parameter. "
                "Call requires_grad_(False) when the module is built, and not in one of its hooks.",
                stacklevel=2,
            )
        if self._base and plan.aggregator.per_client:
            self._check_built_alike(plan.clients)
        sent = plan.initial.select(plan.initial.keys() - self._names)
        return replace(plan, initial=sent, frozen=self._names)

    def _check_built_alike(self, clients: int) -> None:
        """An aggregator without a global model may send nothing, and so leave each client its own values."""
        first = Weights.of(super().__call__(0), self._names)
        for client in range(1, clients):
            if name := _first_changed(first, named_tensors(super().__call__(client))):
                raise SetupError(
                    f"Clients 0 and {client} are built with other values in the frozen parameter {name}. "
                    "Give them the same, or list it in `private_modules`."
                )


class StaysFrozen(Callback):
    """Every engine hands back, as private, exactly those unsent tensors that a visit has changed."""

    def on_update(self, update: Update, round: Round) -> None:
        if changed := sorted(round.run.plan.frozen.intersection(update.state.get(PRIVATE, ()))):
            more = f" and {len(changed) - 1} more" if changed[1:] else ""
            raise SetupError(
                f"Client {update.client} changed the frozen parameter {changed[0]}{more} in round {round.number}, "
                "which send_frozen=False would keep from the server. Start a run with send_frozen=True. If each "
                "client is to have its own, as with a momentum teacher, list it in `auxiliary_modules`."
            )


class FrozenHint(Callback):
    """Speaks after round 1, if most of every update was frozen parameters and no client changed any of them."""

    def __init__(self) -> None:
        self._frozen: dict[str, Tensor] = {}

    def on_round_start(self, round: Round) -> None:
        if round.number == 1:
            sent = round.weights
            frozen = {name: sent[name] for name in frozen_names(round.run.plan.model) & sent.keys()}
            self._bytes, self._sent = sum(tensor.nbytes for tensor in frozen.values()), sent.nbytes
            self._frozen = frozen if 2 * self._bytes > self._sent else {}

    def on_update(self, update: Update, round: Round) -> None:
        if _first_changed(self._frozen, update.buffers):
            self._frozen = {}

    def on_round_end(self, round: Round) -> None:
        if self._frozen and round.accepted:
            warnings.warn(
                f"{self._bytes:,} of the {self._sent:,} bytes that each client sends are frozen parameters, which "
                "round 1 did not change. If they never change, send_frozen=False (send_frozen=false on the command "
                "line) gives the same model without sending or counting them.",
                stacklevel=2,
            )
        self._frozen = {}


def _first_changed(before: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> str | None:
    changed = (name for name, old in before.items() if name not in now or not torch.equal(old, now[name]))
    return next(changed, None)
