"""Whether a module can be stacked, which a step on two copies of one batch shows before any training."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from lightning import LightningModule
from torch.optim import SGD, Adam, AdamW, Optimizer

from flight.client.engine import Brief
from flight.client.lean_loop import check_lean, optimizer_and_schedulers, stand_in_for
from flight.client.live import LiveModel
from flight.client.stacked.feeding import Apart
from flight.client.stacked.stack import Layouts, Stack, layout_of
from flight.client.stacked.step import StackedStep, Unshared
from flight.client.training import Training
from flight.core import ClientRule, Visit, Weights, seeding
from flight.core.contracts import allows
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
PLACES = ("current_epoch", "is_last_batch", "estimated_stepping_batches", "num_training_batches")


@dataclass(frozen=True)
class Findings:
    """What a rehearsal has shown.

    Attributes:
        optimizer: The module's own, as a template.
        layouts: Those in which the gradients arrive. Parameters that lie alike spare a copy in every step.
        reads_place: Whether a step reads its batch's index or its epoch, on which its clients must then agree.
    """

    optimizer: Optimizer
    layouts: Layouts
    reads_place: bool


def refuse(model: LightningModule, cause: str) -> NoReturn:
    raise SetupError(f"{type(model).__name__} cannot be stacked: {cause}. Unset local.stack, or mend that.")


def rehearse(live: LiveModel, brief: Brief, device: torch.device) -> Findings:
    model = live.model
    _check_parts(live, brief)
    weights = Weights.of(model, ())
    visit = Visit(0, 1, brief.seed, brief.data[0], weights, {}, {}, brief.local, (0, 1), device)
    training = Training(model, visit, (), lambda: None)
    with seeding.seeded(0, device), torch.enable_grad():
        stand_in_for(training)
        optimizer = _checked_optimizer(model)
        try:
            return _try_step(live, training, optimizer, brief.precision, reads_place=False)
        except Exception:
            try:
                return _try_step(live, training, optimizer, brief.precision, reads_place=True)
            except Exception as error:
                cause = (
                    str(error)
                    .strip()
                    .partition("\n")[0]
                    .partition(". Unset local.stack")[0]
                    .removesuffix(".")
                )
                refuse(
                    model,
                    cause if isinstance(error, SetupError) else f"under vmap its step fails with: {cause}",
                )


def set_place(trainer: Any, training: Training, epoch: int, last_index: int, known: bool) -> None:
    facts = (epoch, last_index + 1 == len(training), training.total_steps, len(training))
    vars(trainer).update(zip(PLACES, facts, strict=True) if known else dict.fromkeys(PLACES, Unshared()))


def _try_step(
    live: LiveModel, training: Training, optimizer: Optimizer, precision: str, reads_place: bool
) -> Findings:
    stack, feed, layouts = Stack(live, optimizer, 2, {}), Apart(), {}
    stack.fill(slice(2), live.fresh)
    # A module that may be replayed has promised that its place in the visit makes no difference.
    rows, known = stack.rows(0, 2), reads_place or allows(live.model, "graph")
    for name, tensor in rows.tensors.items():
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient, name=name: layouts.update({name: layout_of(gradient[0])}))
    try:
        trainer = stand_in_for(training)
        feed.form(batch := next(feed.epoch(training, 0)))
        set_place(trainer, training, 0, 0, known)
        size, index = training.visit.recorder.batch_size, 0 if known else Unshared()
        StackedStep(stack, rows, training, precision, 0, [index], [size])([feed.stacked([batch, batch])])
        if changed := live.changed():
            raise SetupError(f"its step changes {changed[0]}, which would be one for all the clients")
    finally:
        live.snapshot.restore()
    return Findings(optimizer, layouts, reads_place)


def _check_parts(live: LiveModel, brief: Brief) -> None:
    model = live.model
    try:
        check_lean(model, brief.precision)
    except SetupError as error:
        refuse(model, "it needs " + str(error).partition(" needs ")[2].partition(", which local.loop")[0])
    if not brief.same_model:
        refuse(model, "the clients' modules come from a function, so they may differ")
    if hooks := [hook for hook in _UNSTACKED_HOOKS if overrides(model, LightningModule, hook)]:
        refuse(model, f"it has its own {', '.join(hooks)}")
    if live.with_extra or live.snapshot.generators:
        refuse(model, "it has extra state" if live.with_extra else "it has a random generator of its own")
    for rule in brief.rules:
        declared = next(vars(kind) for kind in type(rule).__mro__ if "adjust_gradients" in vars(kind))
        if overrides(rule, ClientRule, "adjust_gradients") and not declared.get("elementwise"):
            refuse(
                model,
                f"{type(rule).__name__} adjusts the gradients and does not declare `elementwise = True`",
            )


def _checked_optimizer(model: LightningModule) -> Optimizer:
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
    return optimizer
