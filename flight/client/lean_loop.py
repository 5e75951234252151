"""A thin loop that gives the same bits as the Trainer, and refuses by name whatever it lacks."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from flight.client.schedulers import watches_metric
from flight.client.stand_in import StandIn, attach_source, refuse_lean
from flight.client.training import Training
from flight.core.batches import TRANSFERS, transferred
from flight.core.flavours import lightning_of
from flight.errors import SetupError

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
    for _ in LeanLoop(training, precision).turns():
        pass


def stand_in_for(training: Training) -> StandIn:
    model, data = training.model, training.visit.data
    facts = {"num_training_batches": len(training), "accumulate_grad_batches": training.local.accumulate}
    trainer = StandIn(model, training=True, **training.clock._asdict(), **facts)
    attach_source(data, model, trainer)
    return trainer


def autocast_for(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    # Lightning turns off the cache of cast weights, which changes the rounding where a layer is used twice.
    mixed = precision == "bf16-mixed"
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if mixed else nullcontext()


def training_step(training: Training, batch: Any, index: Any) -> tuple[Tensor | None, dict[str, Any]]:
    """The loss, and whatever else the module returned."""
    model: Any = training.model
    given = (batch, index) if _takes_index(model.__class__) else (batch,)
    if training.loss_rules:
        returned = training.with_extra_loss(partial(model.training_step, *given), batch)
    else:
        returned = model.training_step(*given)
    outputs = {} if returned is None or isinstance(returned, Tensor) else dict(returned)
    return outputs.pop("loss") if outputs else returned, outputs


class LeanLoop:
    """One visit's training, in the order of Lightning's automatic optimisation."""

    def __init__(self, training: Training, precision: str) -> None:
        model: Any = training.model
        check_lean(model, precision)
        self.training, self.model, self.trainer = training, model, stand_in_for(training)
        vars(model)["log"] = training.visit.recorder.log
        self.optimizer, self.schedulers = optimizer_and_schedulers(model)
        self.trainer.optimizers = [self.optimizer]
        self._autocast = autocast_for(precision, training.visit.device)
        training.start([self.optimizer], self.schedulers)
        self._by_closure = wants_closure(self.optimizer)

    def turns(self) -> Iterator[None]:
        """Train. Other visits may have their turn wherever this yields."""
        model, trainer = self.model, self.trainer
        model.on_fit_start()
        model.on_train_start()
        while self.training.steps < self.training.total_steps:
            model.on_train_epoch_start()
            yield from self._epoch()
            self.training.visit.recorder.hold_metrics()
            model.on_train_epoch_end()
            self.training.visit.recorder.end_epoch()
            trainer.current_epoch += 1
        model.on_train_end()
        model.on_fit_end()

    def _epoch(self) -> Iterator[None]:
        training, trainer = self.training, self.trainer
        for index, batch in enumerate(self._batches()):
            self._train_on(
                batch, index, (index + 1) % training.local.accumulate == 0 or trainer.is_last_batch
            )
            if training.steps == training.total_steps:
                break
        yield

    def _batches(self) -> Iterator[Any]:
        device, count = self.training.visit.device, len(self.training)
        transfers = device.type != "cpu" or has_transfer_hooks(self.model)
        for number, batch in enumerate(self.training, start=1):
            self.trainer.is_last_batch = number == count
            yield transferred(self.model, batch, device) if transfers else batch

    def _train_on(self, batch: Any, index: int, steps: bool) -> None:
        if self.model.on_train_batch_start(batch, index) == -1:
            refuse_lean(self.model, "on_train_batch_start to end an epoch")
        if steps and self._by_closure:
            outputs = self._step_by_closure(batch, index)
        else:
            outputs = self._gradients(batch, index)
            if steps:
                self._step()
        if steps:
            self.trainer.global_step += 1
            self._step_schedulers(index)
        self.training.after_batch(outputs)
        self.model.on_train_batch_end(outputs, batch, index)

    def _gradients(self, batch: Any, index: int) -> dict[str, Any]:
        model, optimizer, accumulate = self.model, self.optimizer, self.training.local.accumulate
        with self._autocast:
            loss, outputs = training_step(self.training, batch, index)
        if index % accumulate == 0:
            model.on_before_zero_grad(optimizer)
            _zero_grad(optimizer)
        if loss is not None:
            loss = loss if accumulate == 1 else loss / accumulate
            model.on_before_backward(loss)
            loss.backward()
            model.on_after_backward()
            outputs["loss"] = loss.detach()
        return outputs

    def _step_by_closure(self, batch: Any, index: int) -> dict[str, Any]:
        """An optimiser of the user's own may act before the gradients are computed, or ask for them twice."""
        outputs: dict[str, Any] = {}

        @torch.enable_grad()
        def closure() -> Any:
            outputs.update(self._gradients(batch, index))
            self.training.before_step(self.optimizer)
            self._prepare_step()
            return outputs.get("loss")

        self.optimizer.step(closure=closure)
        return outputs

    def _step(self) -> None:
        self.training.count_step(self.optimizer)
        self._finish_gradients()
        unprofiled_step(self.optimizer)

    def _finish_gradients(self) -> None:
        self.training.adjust_gradients(self.optimizer)
        self._prepare_step()

    def _prepare_step(self) -> None:
        self.model.on_before_optimizer_step(self.optimizer)
        if (clip_norm := self.training.local.clip_norm) is not None:
            torch.nn.utils.clip_grad_norm_(parameters_of(self.optimizer), clip_norm)

    def _step_schedulers(self, index: int) -> None:
        for config in self.schedulers:
            if config["interval"] == "step":
                due = (index + 1) % config["frequency"] == 0
            else:
                due = (
                    self.trainer.is_last_batch and (self.trainer.current_epoch + 1) % config["frequency"] == 0
                )
            if due:
                config["scheduler"].step()


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_transfer_hooks(model: LightningModule) -> bool:
    return not _own_hooks(model).isdisjoint(TRANSFERS)


def wants_closure(optimizer: Any) -> bool:
    """Whether it could matter that a Trainer computes the gradients inside the optimiser's step."""
    return _reads_closure(optimizer.__class__) or bool(vars(optimizer).get("_optimizer_step_pre_hooks"))


@lru_cache(maxsize=64)
def _reads_closure(kind: Any) -> bool:
    step = inspect.unwrap(kind.step)
    if step.__module__.startswith("torch.optim."):
        return False
    used = {
        str(each.argval)
        for each in dis.get_instructions(step)
        if "LOAD_" in each.opname and "CONST" not in each.opname
    }
    given = inspect.signature(step).parameters.values()
    takers = [each.name for each in given if each.name == "closure" or each.kind is each.VAR_KEYWORD]
    return any(name in text for name in takers for text in used)


def _zero_grad(optimizer: Optimizer) -> None:
    if type(optimizer).zero_grad is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for group in optimizer.param_groups:  # torch's spends most of its time on the profiler
        for parameter in group["params"]:
            parameter.grad = None


def unprofiled_step(optimizer: Any) -> None:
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
        if watches_metric(config) or not isinstance(scheduler, LRScheduler):
            refuse_lean(model, f"the scheduler {type(scheduler).__name__}")
        if config["interval"] not in ("step", "epoch"):
            raise SetupError(f"A scheduler's interval is {config['interval']!r}: use 'step' or 'epoch'.")
    return found, configs


def _own_hooks(model: Any) -> frozenset[str]:
    return _class_hooks(model.__class__).union(vars(model).keys() & _WATCHED)


@lru_cache(maxsize=64)
def _class_hooks(kind: type) -> frozenset[str]:
    base = lightning_of(kind).LightningModule
    return frozenset(hook for hook in _WATCHED if getattr(kind, hook) is not getattr(base, hook))


@lru_cache(maxsize=64)
def _takes_index(kind: Any) -> bool:
    return is_param_in_hook_signature(kind.training_step, "batch_idx", min_args=2)
