"""Which loop and which engine a run gets."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from flight.client.engine import Brief, Engine
from flight.client.lean_loop import check_lean, optimizer_and_schedulers
from flight.client.one_by_one import OneByOne
from flight.core import ClientRule, Plan
from flight.core.contracts import allows
from flight.core.rule import overrides
from flight.errors import SetupError
from flight.models.base import ImageModel

_VISIT_HOOKS = ("prepare", "on_receive", "on_batch", "adjust_gradients", "on_send")
_OWN_LAYERS = ("torch.nn.", "torchvision.", "flight.")


def choose_loop(plan: Plan, device: torch.device) -> Plan:
    """The plan with a loop in place of "auto". A loop that was asked for and cannot serve is refused."""
    if plan.local.loop != "auto":
        _check(plan, plan.local.loop, device)
        return plan
    reason = ""
    for loop in ("lean", "lightning"):
        try:
            _check_safe(plan, loop)
            _check(plan, loop, device)
            break
        except SetupError as error:
            reason = str(error).split(". ")[0].removesuffix(".") + "."
    return replace(plan, local=replace(plan.local, loop=loop), loop_reason=reason)


def new_engine(brief: Brief, device: torch.device) -> Engine:
    return OneByOne(brief, device)


def _check(plan: Plan, loop: str, device: torch.device) -> None:
    if loop != "lightning":
        check_lean(plan.model, plan.precision)


def _check_safe(plan: Plan, loop: str) -> None:
    """Only what has declared a loop safe gets it unasked."""
    for model in _models(plan) if loop != "lightning" else ():
        _check_declared(model, plan, loop)
        check_lean(model, plan.precision)
        if isinstance(model, ImageModel):  # whose optimiser is the user's to choose
            kind = type(optimizer_and_schedulers(model)[0])
            if not kind.__module__.startswith("torch.optim."):
                raise SetupError(f"{kind.__name__} is none of torch's optimisers.")


def _check_declared(model: nn.Module, plan: Plan, loop: str) -> None:
    rules = [rule for rule in plan.rules if any(overrides(rule, ClientRule, hook) for hook in _VISIT_HOOKS)]
    for part in (*_parts(model), *rules):
        if not allows(part, loop):
            raise SetupError(
                f"{getattr(part, '__name__', type(part).__name__)} does not declare local.loop={loop} safe. If it "
                f'is, give it the attribute `fastest_loop = "{loop}"`. Otherwise use local.loop=auto.'
            )


def _models(plan: Plan) -> Iterator[Any]:
    yield plan.model
    yield from map(plan.new_model, range(1, 1 if plan.same_model else plan.clients))


def _parts(model: Any) -> Iterator[object]:
    """A user's module answers for all that it holds. flight's own cannot, for what they were given."""
    yield model
    if isinstance(model, ImageModel):
        yield from (part for part in (model.backbone, model.augment) if part is not None)
        yield from _foreign_layers(model)


def _foreign_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).__module__.startswith(_OWN_LAYERS) and "fastest_loop" not in vars(child):
            yield from _foreign_layers(child)
        else:
            yield child
