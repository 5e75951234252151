"""A thin loop that gives the same bits as the Trainer, and refuses by name whatever it lacks."""

from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from flight.client.stand_in import StandIn, refuse_lean
from flight.client.training import Training
from flight.core.batches import transferred
from flight.errors import SetupError

TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
LACKING = (
    "prepare_data",
    "setup",
    "teardown",
    "configure_model",
    "configure_callbacks",
    "configure_gradient_clipping",
    "backward",
    "optimizer_step",
    "optimizer_zero_grad",
    "lr_scheduler_step",
)
_WATCHED = frozenset(TRANSFERS + LACKING)


def check_lean(model: LightningModule, precision: str) -> None:
    if lacking := [hook for hook in LACKING if hook in _own_hooks(model)]:
        refuse_lean(model, f"its own {', '.join(lacking)}")
    if not model.automatic_optimization:
        refuse_lean(model, "manual optimisation")
    if precision == "16-mixed":
        refuse_lean(model, "the loss scaling of precision=16-mixed (bf16-mixed needs none)")


def train_lean(training: Training, precision: str) -> None:
    model: Any = training.model
    check_lean(model, precision)
    recorder = training.visit.recorder
    trainer = StandIn(
        model,
        training=True,
        max_epochs=training.epochs or -1,
        max_steps=training.local.steps or -1,
        estimated_stepping_batches=training.total_steps,
        num_training_batches=len(training),
        accumulate_grad_batches=training.local.accumulate,
    )
    vars(model)["log"] = recorder.log
    optimizer, schedulers = optimizer_and_schedulers(model)
    trainer.optimizers = [optimizer]
    training.start([optimizer], [config["scheduler"] for config in schedulers])
    model.on_fit_start()
    model.on_train_start()
    while trainer.global_step < training.total_steps:
        model.on_train_epoch_start()
        _epoch(training, trainer, schedulers, precision)
        model.on_train_epoch_end()
        recorder.end_epoch()
        trainer.current_epoch += 1
    model.on_train_end()
    model.on_fit_end()


def _epoch(training: Training, trainer: StandIn, schedulers: list[Any], precision: str) -> None:
    """The order is that of Lightning's automatic optimisation."""
    model: Any = training.model
    (optimizer,), device = trainer.optimizers, training.visit.device
    accumulate, clip_norm = training.local.accumulate, training.local.clip_norm
    # Lightning turns off the cache of cast weights, which changes the rounding where a layer is used twice.
    mixed = precision == "bf16-mixed"
    autocast = torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if mixed else nullcontext()
    batches, takes_index = len(training), _takes_index(model.__class__)
    transfers = device.type != "cpu" or not _own_hooks(model).isdisjoint(TRANSFERS)
    for index, batch in enumerate(training):
        trainer.is_last_batch = index + 1 == batches
        if transfers:
            batch = transferred(model, batch, device)
        if model.on_train_batch_start(batch, index) == -1:
            refuse_lean(model, "on_train_batch_start to end an epoch")
        with autocast:
            returned = model.training_step(batch, index) if takes_index else model.training_step(batch)
        outputs = {} if returned is None or isinstance(returned, Tensor) else dict(returned)
        loss = outputs.pop("loss") if outputs else returned
        if index % accumulate == 0:
            model.on_before_zero_grad(optimizer)
            for group in optimizer.param_groups:  # `zero_grad` spends most of its time on the profiler
                for parameter in group["params"]:
                    parameter.grad = None
        if loss is not None:
            loss = loss if accumulate == 1 else loss / accumulate
            model.on_before_backward(loss)
            loss.backward()
            model.on_after_backward()
            outputs["loss"] = loss.detach()
        if (index + 1) % accumulate == 0 or trainer.is_last_batch:
            _step(training, optimizer, clip_norm)
            trainer.global_step += 1
            for config in schedulers:
                if config["interval"] == "step":
                    due = (index + 1) % config["frequency"] == 0
                else:
                    due = trainer.is_last_batch and (trainer.current_epoch + 1) % config["frequency"] == 0
                if due:
                    config["scheduler"].step()
        training.after_batch(outputs)
        model.on_train_batch_end(outputs, batch, index)
        if trainer.global_step == training.total_steps:
            break


def _step(training: Training, optimizer: Optimizer, clip_norm: float | None) -> None:
    training.before_step(optimizer)
    training.model.on_before_optimizer_step(optimizer)
    if clip_norm is not None:
        stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        torch.nn.utils.clip_grad_norm_(stepped, clip_norm)
    _unprofiled_step(optimizer)


def _unprofiled_step(optimizer: Any) -> None:
    """`optimizer.step()`, without the profiler's wrapper unless that has hooks to run: it slows a tiny step."""
    step = type(optimizer).step
    own = vars(optimizer)  # a wrapper around another optimiser may lack these
    own_hooks = own.get("_optimizer_step_pre_hooks", True) or own.get("_optimizer_step_post_hooks")
    hooked = own_hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    if hooked or "step" in own or not getattr(step, "hooked", False):
        optimizer.step()
    else:
        step.__wrapped__(optimizer)


def optimizer_and_schedulers(model: LightningModule) -> tuple[Optimizer, list[dict[str, Any]]]:
    """Read every form in which `configure_optimizers` can give one optimiser."""
    found: Any = model.configure_optimizers()
    if isinstance(found, list | tuple) and len(found) == 1:
        found = found[0]
    schedulers = []
    if isinstance(found, dict):
        found, schedulers = found["optimizer"], [found["lr_scheduler"]] if "lr_scheduler" in found else []
    elif (
        isinstance(found, list | tuple)
        and len(found) == 2
        and isinstance(found[0], list)
        and len(found[0]) == 1
    ):
        found, schedulers = found[0][0], found[1] if isinstance(found[1], list) else [found[1]]
    if not isinstance(found, Optimizer) or isinstance(found, LBFGS):
        refuse_lean(model, "configure_optimizers to give something other than one first-order optimiser")
    configs = [
        {"interval": "epoch", "frequency": 1, **(entry if isinstance(entry, dict) else {"scheduler": entry})}
        for entry in schedulers
    ]
    for config in configs:
        scheduler = config["scheduler"]
        if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler):
            refuse_lean(model, f"the scheduler {type(scheduler).__name__}")
        if config["interval"] not in ("step", "epoch"):
            raise SetupError(f"A scheduler's interval is {config['interval']!r}: use 'step' or 'epoch'.")
    return found, configs


def _own_hooks(model: Any) -> frozenset[str]:
    return _class_hooks(model.__class__).union(vars(model).keys() & _WATCHED)


@lru_cache(maxsize=64)
def _class_hooks(kind: type) -> frozenset[str]:
    return frozenset(hook for hook in _WATCHED if getattr(kind, hook) is not getattr(LightningModule, hook))


@lru_cache(maxsize=64)
def _takes_index(kind: Any) -> bool:
    return is_param_in_hook_signature(kind.training_step, "batch_idx", min_args=2)
