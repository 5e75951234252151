"""The Trainer of a visit, with its callback, for either of Lightning's two packages."""

import warnings
from functools import cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.optim import Optimizer

from flight.client.callbacks import check_brought
from flight.client.training import Training
from flight.core.trainers import derived
from flight.errors import SetupError

_told: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()


@cache
def parts_for(lightning: Any) -> Any:
    return SimpleNamespace(
        Trainer=derived(_OnTheClock, lightning.Trainer), Hooks=derived(_Hooks, lightning.Callback)
    )


class _OnTheClock:
    """Tells the module the time of the visit's clock. The loops go by counters of their own."""

    visit_training: Any = None
    first_epoch = 0

    @property
    def current_epoch(self) -> int:
        return self.first_epoch + super().current_epoch  # type: ignore[misc]

    @current_epoch.setter
    def current_epoch(self, epoch: int) -> None:
        self.first_epoch += epoch - self.current_epoch

    @property
    def global_step(self) -> int:
        training, counted = self.visit_training, super().global_step  # type: ignore[misc]
        if training is None or not training.local.count:
            return counted
        return training.clock.global_step + (
            counted if training.model.automatic_optimization else training.steps_done
        )

    def _length(self, name: str) -> int:
        return getattr(super() if self.visit_training is None else self.visit_training.clock, name)

    max_epochs = property(lambda self: self._length("max_epochs"))
    max_steps = property(lambda self: self._length("max_steps"))
    estimated_stepping_batches = property(lambda self: self._length("estimated_stepping_batches"))


class _Hooks:
    def __init__(self, training: Training) -> None:
        self.training = training
        self._metrics: dict[str, Any] = {}  # the torchmetrics objects that were logged in this epoch
        self._received = {name: (each, each._version) for name, each in training.model.named_parameters()}

    def log_for_module(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        """Schedulers and callbacks may read `trainer.callback_metrics`, so Lightning hears of each value too."""
        model = self.training.model
        self.training.visit.recorder.log(name, value, *args, **options)
        if not isinstance(value, nn.Module):
            type(model).log(model, name, value, *args, **options)
            return
        self._metrics[name] = value
        if model._current_fx_name == "on_train_epoch_end":
            self._tell_metrics(model.trainer)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        for callback in trainer.callbacks[1:]:  # those of `local.callbacks` have passed a stricter check
            for text in check_brought(callback, module, self.training.local):
                _warn_once(module, text)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if new := [
            name for name, each in module.named_parameters() if each is not self._received.get(name, [0])[0]
        ]:
            raise SetupError(
                f"{type(module).__name__} makes {new[0]} in a hook such as setup, which runs again in every visit and "
                "would discard what was learnt. Make each layer in __init__, or in configure_model, once only and "
                "without self.trainer."
            )
        trainer.fit_loop.max_epochs = self.training.epochs or -1  # it has taken the clock's for its own
        schedulers = list(map(vars, trainer.lr_scheduler_configs))
        self.training.start(trainer.optimizers, schedulers, getattr(trainer.precision_plugin, "scaler", None))

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Optimizer) -> None:
        self.training.before_step(optimizer)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        training = self.training
        training.after_batch(outputs)
        if training.steps >= training.total_steps and (training.local.steps or training.visit.limit):
            trainer.should_stop = True

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self.training.visit.recorder.hold_metrics()
        self._tell_metrics(trainer)

    def _tell_metrics(self, trainer: Any) -> None:
        trainer.callback_metrics.update({name: metric.compute() for name, metric in self._metrics.items()})
        self._metrics.clear()

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        received, self._received = self._received, {}
        if reset := [
            name for name, (each, old) in received.items() if each._version != old and each.requires_grad
        ]:
            _warn_once(
                module,
                f"{type(module).__name__} changes {reset[0]} before its first batch, and does so in every visit. "
                "If that initialises it, nothing learnt is kept: move those lines to __init__.",
            )
        self.training.visit.recorder.end_epoch()  # here, so that the module's own epoch end has had its turn

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.training.visit.recorder.end_epoch()


def _warn_once(module: nn.Module, text: str) -> None:
    """Python would repeat it, since each visit sets the warning filters anew."""
    if text not in (told := _told.setdefault(module, set())):
        told.add(text)
        warnings.warn(text, stacklevel=2)
