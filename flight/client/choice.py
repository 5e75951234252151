"""Which loop and which engine a run gets."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from flight.client.engine import Brief, Engine
from flight.client.graph.engine import SideBySide
from flight.client.graph.loop import check_optimizer
from flight.client.habits import check_habits
from flight.client.lean_loop import check_lean, optimizer_and_schedulers
from flight.client.one_by_one import OneByOne
from flight.client.snapshot import Snapshot
from flight.client.stacked.engine import Stacked
from flight.core import ClientRule, Plan
from flight.core.contracts import allows
from flight.core.rule import overrides
from flight.core.weights import named_tensors
from flight.errors import SetupError
from flight.models.base import ImageModel

_VISIT_HOOKS = (
    "prepare on_receive run_training on_batch extra_loss adjust_gradients on_send personalize adapt".split()
)
_OWN_LAYERS = ("torch.nn.", "torchvision.", "flight.")


def choose_loop(plan: Plan, device: torch.device) -> Plan:
    """The plan with a loop in place of "auto". A loop that was asked for and cannot serve is refused.

    "auto" leaves the graph loop out, since its capture has not been tested on a GPU.
    """
    local = plan.local
    check_habits(plan)
    _check_extra_losses(plan)
    if local.loop == "lean" and not local.stack:
        check_lean(plan.model, plan.precision)
    elif local.loop == "graph":
        _check_graph(plan, device)
    if local.loop != "auto":
        return plan
    allows(plan.model, "lean")  # a misspelt declaration is an error, and no reason for a slower loop
    try:
        if not local.stack:
            _check_lean_unasked(plan)
        loop, reason = "lean", ""
    except SetupError as error:
        loop, reason = "lightning", str(error).split(". ")[0].removesuffix(".") + "."
    if (local.lanes or 1) > 1:
        warnings.warn(f"local.lanes={local.lanes} has no effect without local.loop=graph.", stacklevel=2)
    return replace(plan, local=replace(local, loop=loop, lanes=None), loop_reason=reason)


def new_engine(brief: Brief, device: torch.device) -> Engine:
    if brief.local.stack:
        return Stacked(brief, device)
    return (SideBySide if brief.local.loop == "graph" else OneByOne)(brief, device)


def _check_extra_losses(plan: Plan) -> None:
    for rule in (rule for rule in plan.rules if overrides(rule, ClientRule, "extra_loss")):
        name, model = type(rule).__name__, type(plan.model).__name__
        if not plan.model.automatic_optimization:
            raise SetupError(
                f"{name} adds to the loss, but {model} optimises manually and so runs its backward pass itself. "
                f"Add the term in {model}.training_step, or leave the rule out."
            )
        if plan.local.compile and rule.watches(plan.model):
            raise SetupError(f"{name} reads the step's features, which compiling hides. Unset local.compile.")


def _check_lean_unasked(plan: Plan) -> None:
    if plan.local.callbacks:
        raise SetupError("local.callbacks need one.")
    for model in _models(plan):
        _check_declared(model, plan, "lean")
        check_lean(model, plan.precision)
        if isinstance(model, ImageModel) and (found := _optimizer(model)):  # which is the user's to choose
            kind = type(found[0])
            if not kind.__module__.startswith("torch.optim."):
                raise SetupError(f"{kind.__name__} is none of torch's optimisers.")


def _check_graph(plan: Plan, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise SetupError(
            f"local.loop=graph needs CUDA, and the device is {device.type}. Use local.loop=lean."
        )
    for rule in (rule for rule in plan.rules if overrides(rule, ClientRule, "run_training")):
        raise SetupError(
            f"{type(rule).__name__} trains in phases, which local.loop=graph does not replay. Use local.loop=auto."
        )
    for model in _models(plan):
        _check_declared(model, plan, "graph")
        check_lean(model, plan.precision)
        if Snapshot(model, named_tensors(model).values()).generators:
            raise SetupError(
                f"{type(model).__name__} has a random generator of its own, which a replayed step would not advance. "
                "Draw from torch's global one, or use local.loop=lean."
            )
        if not plan.local.stack and (found := _optimizer(model)):
            check_optimizer(model, *found)


def _optimizer(model: Any) -> Any:
    """With its schedulers, or None if the module needs a visit to make it. It is then checked in the first."""
    try:
        return optimizer_and_schedulers(model)
    except SetupError:
        raise
    except Exception:
        return None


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
