"""A visit under a real Lightning Trainer."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.optim import Optimizer

from flight.client.training import Training
from flight.errors import SetupError

# Advice about loaders, loggers and devices, none of which the user chooses here.
_CHATTER = (
    ".*(does not have many workers|no logger configured|val_dataloader|GPU available but not used"
    "|`srun` command is available|infer the `batch_size`|in eval mode at the start|LeafSpec).*"
)


def train_with_trainer(training: Training, precision: Any) -> None:
    model, local, recorder = training.model, training.local, training.visit.recorder
    if not model.automatic_optimization and (local.clip_norm or local.accumulate > 1):
        raise SetupError(
            f"{type(model).__name__} optimises manually, so it must clip and accumulate by itself. "
            "Leave local.clip_norm and local.accumulate unset."
        )

    def log(name: str, value: Any, *args: Any, **options: Any) -> None:
        recorder.log(name, value, *args, **options)
        if not isinstance(value, nn.Module):  # schedulers and hooks may read `trainer.callback_metrics`
            type(model).log(model, name, value, *args, **options)

    vars(model)["log"] = log
    with _quiet(), _with_extra_loss(training):
        # A Trainer keeps its counters, so each visit needs a new one.
        trainer = Trainer(
            accelerator=training.visit.device.type,
            devices=[training.visit.device.index] if training.visit.device.type == "cuda" else 1,
            strategy=_StayOnDevice(training.visit.device),
            plugins=[LightningEnvironment()],  # or it would take a Slurm job for its own
            default_root_dir=_empty_folder().name,  # it loads any hpc_ckpt_* that it finds there
            precision=precision,
            max_epochs=training.epochs or -1,
            max_steps=local.steps or -1,
            accumulate_grad_batches=local.accumulate,
            gradient_clip_val=local.clip_norm,
            callbacks=[_Hooks(training)],
            limit_val_batches=0,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        try:
            trainer.fit(model, training)
        finally:
            # A finished Trainer lingers in reference cycles; empty it of everything large.
            trainer.strategy.optimizers = []
            trainer.strategy.lr_scheduler_configs = []
            trainer.callbacks.clear()  # type: ignore[attr-defined]
            trainer.fit_loop._data_source.instance = None
            trainer.fit_loop._combined_loader = trainer.fit_loop._data_fetcher = None


class _Hooks(Callback):
    def __init__(self, training: Training) -> None:
        self.training = training

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.training.start(trainer.optimizers, schedulers, getattr(trainer.precision_plugin, "scaler", None))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        self.training.before_step(optimizer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        training = self.training
        training.after_batch(outputs)
        if training.steps >= training.total_steps < training.planned_steps:
            trainer.should_stop = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.training.visit.recorder.end_epoch()  # here, so that the module's own epoch end has had its turn

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.training.visit.recorder.end_epoch()


@contextmanager
def _with_extra_loss(training: Training) -> Iterator[None]:
    own = vars(training.model)
    step, before = training.model.training_step, own.get("training_step")

    @wraps(step)  # the Trainer reads its signature
    def training_step(batch: Any, *index: int) -> Any:
        return training.with_extra_loss(partial(step, batch, *index), batch)

    if training.loss_rules:
        own["training_step"] = training_step
    try:
        yield
    finally:
        own.pop("training_step", None)
        own.update({"training_step": before} if before else {})


class _StayOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """The default moves the module and its optimiser to the CPU."""


@cache
def _empty_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="flight-trainer-")


@contextmanager
def _quiet() -> Iterator[None]:
    loggers = [logging.getLogger(f"lightning.{part}") for part in ("pytorch", "fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _CHATTER)
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
