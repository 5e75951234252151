"""What a stack cannot serve, since all its clients share one module and one kind of optimiser."""

from typing import Any, NoReturn

import torch
from lightning import LightningModule
from torch.optim import SGD, Adam, AdamW, Optimizer

from flight.client.engine import Brief
from flight.client.lean_loop import check_lean, optimizer_and_schedulers
from flight.client.live import LiveModel
from flight.core import ClientRule
from flight.core.flavours import has_own
from flight.core.rule import overrides
from flight.errors import SetupError

_UNSTACKED_HOOKS = (
    "on_train_epoch_start",
    "on_train_epoch_end",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)


class UnstackableError(SetupError):
    """A refusal that has named its cause."""


def refusal(model: object, cause: str) -> UnstackableError:
    return UnstackableError(
        f"{type(model).__name__} cannot be stacked: {cause}. Unset local.stack, or mend that."
    )


def refuse(model: object, cause: str) -> NoReturn:
    raise refusal(model, cause)


def check_parts(live: LiveModel, brief: Brief) -> None:
    model = live.model
    try:
        check_lean(model, brief.precision)
    except SetupError as error:
        refuse(model, "it needs " + str(error).partition(" needs ")[2].partition(", which local.loop")[0])
    if not brief.same_model:
        refuse(model, "the clients' modules come from a function, so they may differ")
    if hooks := [hook for hook in _UNSTACKED_HOOKS if has_own(model, hook)]:
        refuse(model, f"it has its own {', '.join(hooks)}")
    if live.with_extra or live.snapshot.generators:
        refuse(model, "it has extra state" if live.with_extra else "it has a random generator of its own")
    for rule in brief.rules:
        if hooks := [hook for hook in ("extra_loss", "run_training") if overrides(rule, ClientRule, hook)]:
            refuse(model, f"{type(rule).__name__} has its own {hooks[0]}")
        declared = next(vars(kind) for kind in type(rule).__mro__ if "adjust_gradients" in vars(kind))
        if overrides(rule, ClientRule, "adjust_gradients") and not declared.get("elementwise"):
            refuse(
                model,
                f"{type(rule).__name__} adjusts the gradients and does not declare `elementwise = True`",
            )


def checked_optimizer(model: LightningModule) -> Optimizer:
    try:
        optimizer, schedulers = optimizer_and_schedulers(model)
    except SetupError:
        refuse(model, "it does not have one plain optimiser")
    if type(optimizer) not in (SGD, Adam, AdamW):
        refuse(model, f"it uses {type(optimizer).__name__}, and a stack takes SGD, Adam and AdamW")
    if schedulers:
        refuse(
            model, f"it has the scheduler {type(schedulers[0]['scheduler']).__name__} (local.schedule works)"
        )
    if any(group.get("dampening") for group in optimizer.param_groups):
        refuse(model, "its SGD has dampening")
    check_unhooked(model, optimizer)
    return optimizer


def check_unhooked(model: LightningModule, optimizer: Any) -> None:
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        refuse(model, "its optimiser has hooks")


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each group's parameters and options, apart from the rate."""
    return [
        {**group, "params": list(map(id, group["params"])), "lr": None} for group in optimizer.param_groups
    ]


def check_shared(live: LiveModel, culprit: str) -> None:
    """Refuse whatever has changed the module itself, which would then be one for all the clients."""
    loose = (
        "a tensor that is no buffer" for now, before in live.snapshot.tensors() if not _equal(now, before)
    )
    if changed := [*live.changed(), *loose]:
        refuse(live.model, f"{culprit} changes {changed[0]}, and a stack's clients share one module")
    for name, tensor in live.tensors.items():
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            refuse(live.model, f"{name} has a gradient hook")
        if tensor.grad is not None:
            refuse(
                live.model, f"its step reaches {name} through a tuple or a closure, and not through its layer"
            )


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or torch.equal(a.nan_to_num(), b.nan_to_num())
