"""Scores from a module's own `test_step` or `validation_step`, under a real Trainer."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import ConcatDataset
from torchmetrics import Metric

from flight.core import Visit, signals
from flight.core.flavours import lightning_of
from flight.core.loaders import Loaded, batch_size_of, scored_batches, source_of
from flight.core.recorder import Recorder, Spellings
from flight.core.trainers import derived, quiet, trainer_options
from flight.evaluation.features import reading
from flight.evaluation.outputs import LastOutput

_idle: dict[tuple[Any, ...], Any] = {}  # Trainers, as building one takes several times as long as a small set


def by_step(
    model: Any, parts: Sequence[Any], prefix: str, stage: str, visit: Visit, precision: str
) -> tuple[dict[str, float], dict[str, int]]:
    """What is logged, all NaN if the module's output was not finite; and the directions that metrics declare."""
    lightning, stand_in = lightning_of(model), model.trainer
    batches = _Batches(parts, max(visit.local.batch_size, 32), model)
    with quiet(), _trainer(lightning, visit.device, precision) as trainer, LastOutput(model) as output:
        listener = derived(_Listener, lightning.Callback)(model, prefix, batches, output)
        trainer.callbacks, trainer.clock = [listener], vars(stand_in)
        _attach(parts[0], trainer, model)
        vars(model)["log"] = listener.hear
        (trainer.validate if stage == "validation" else trainer.test)(model, batches, verbose=False)
    vars(model)["_trainer"] = stand_in
    model.eval()
    return listener.scores(), listener.directions


class _Batches:
    """What the module finds as `trainer.val_dataloaders` or `trainer.test_dataloaders`."""

    def __init__(self, parts: Sequence[Any], batch_size: int, model: Any) -> None:
        self._parts, self._length, self._model = parts, batch_size, model
        sets = [part.dataset if isinstance(part, Loaded) else part for part in parts]
        self.dataset = sets[0] if len(sets) == 1 else ConcatDataset(sets)
        self.batch_size = self.latest_size = batch_size_of(parts[0], batch_size)

    def __len__(self) -> int:
        return sum(
            part.batches if isinstance(part, Loaded) else math.ceil(len(part) / self._length)
            for part in self._parts
        )

    def __iter__(self) -> Iterator[Any]:
        for part in self._parts:
            _attach(part, self._model.trainer, self._model)
            with reading(part, self._model):
                for batch, self.latest_size in scored_batches(part, self._length):  # noqa: B020
                    yield batch


class _Listener:
    """The first callback. It reduces what is logged in double precision, where Lightning would in single."""

    def __init__(self, model: Any, prefix: str, batches: _Batches, output: LastOutput) -> None:
        self._model, self._prefix, self._batches, self._output = model, prefix, batches, output
        self._recorders: dict[str, Recorder] = {}  # by hook, as a later one's value replaces an earlier one's
        self._metrics: dict[str, tuple[Recorder, Metric]] = {}
        self._finite, self._spellings = True, Spellings()
        self.directions: dict[str, int] = {}

    def hear(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        """Stands in for `self.log`, and passes numbers on to it for `trainer.callback_metrics`."""
        recorder = self._recorders.setdefault(self._model._current_fx_name, Recorder(self._prefix))
        self._spellings.note(_bare(name), name)
        if isinstance(value, Metric):
            self._metrics[name] = recorder, value
            if value.higher_is_better is not None:
                self.directions[_bare(name)] = 1 if value.higher_is_better else -1
            return
        options["batch_size"] = options.get("batch_size") or self._batches.latest_size
        type(self._model).log(self._model, name, value, *args, **options)
        recorder.log(_bare(name), value, *args, **options)

    def scores(self) -> dict[str, float]:
        logged = (item for recorder in self._recorders.values() for item in recorder.results().items())
        return {
            key.removeprefix(f"{self._prefix}/"): value if self._finite else math.nan for key, value in logged
        }

    def _after_batch(self, *_: Any) -> None:
        self._finite = self._finite and self._output.finite
        signals.check()

    def _compute(self, trainer: Any, module: Any) -> None:
        """Those metrics that a step logged are computed before the module's epoch end can reset them."""
        for name, (recorder, metric) in self._metrics.items():
            trainer.callback_metrics[name] = value = metric.compute()
            recorder.log(_bare(name), value)
        self._metrics.clear()

    on_validation_batch_end = on_test_batch_end = _after_batch
    on_validation_epoch_end = on_test_epoch_end = on_validation_end = on_test_end = _compute


def _bare(name: str) -> str:
    for known in ("test/", "test_", "val/", "val_"):
        name = name.removeprefix(known)
    return name


class _Scoring:
    """A Trainer that tells the time of the visit, and not of a `fit` that it never ran."""

    clock: dict[str, Any]

    def _told(self, name: str) -> Any:
        return self.clock[name] if name in self.clock else getattr(super(), name)

    current_epoch = property(lambda self: self._told("current_epoch"))
    global_step = property(lambda self: self._told("global_step"))
    max_epochs = property(lambda self: self._told("max_epochs"))
    max_steps = property(lambda self: self._told("max_steps"))
    estimated_stepping_batches = property(lambda self: self._told("estimated_stepping_batches"))


@contextmanager
def _trainer(lightning: Any, device: torch.device, precision: str) -> Iterator[Any]:
    """One that remembers nothing of the block afterwards. After an error it does not serve again."""
    key = (lightning, device, precision)
    if (trainer := _idle.pop(key, None)) is None:
        # Tensors made in inference mode could not be trained on later.
        options = {**trainer_options(lightning, device, precision), "inference_mode": False}
        trainer = derived(_Scoring, lightning.Trainer)(**options)
        trainer._signal_connector.register_signal_handlers = lambda: None  # on SIGTERM it would exit with 0
    before = dict(vars(trainer))
    yield trainer
    vars(trainer).clear()
    vars(trainer).update(before)
    trainer.strategy.connect(None)
    trainer._data_connector._datahook_selector = None
    for loop in (
        trainer.fit_loop,
        trainer.fit_loop.epoch_loop.val_loop,
        trainer.validate_loop,
        trainer.test_loop,
        trainer.predict_loop,
    ):
        loop._data_source.instance = loop._combined_loader = None
    _idle[key] = trainer


def _attach(part: Any, trainer: Any, model: Any) -> None:
    source = source_of(part)
    trainer.datamodule = source if lightning_of(source) is lightning_of(model) else None
