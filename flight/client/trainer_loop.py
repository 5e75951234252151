"""A visit under a real Lightning Trainer."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial, wraps
from typing import Any

from flight.client.schedulers import NO_VALIDATION
from flight.client.stand_in import attach_source
from flight.client.trainer_parts import parts_for
from flight.client.training import Training
from flight.core.flavours import lightning_of
from flight.errors import SetupError

# Advice about loaders, loggers and devices, none of which the user chooses here.
_CHATTER = (
    ".*(does not have many workers|no logger configured|val_dataloader|GPU available but not used"
    "|`srun` command is available|infer the `batch_size`|in eval mode at the start|LeafSpec|You have overridden).*"
)
_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


def train_with_trainer(training: Training, precision: Any) -> None:
    model, local, device = training.model, training.local, training.visit.device
    lightning = lightning_of(model)
    parts = parts_for(lightning)
    hooks = parts.Hooks(training)
    vars(model)["log"] = hooks.log_for_module
    with quiet(), _with_extra_loss(training):
        # A Trainer keeps its counters, so each visit needs a new one.
        trainer = parts.Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            strategy=parts.StayOnDevice(device),
            # or it would take a Slurm job for its own
            plugins=[parts.Environment()],
            default_root_dir=_empty_folder().name,  # it loads any hpc_ckpt_* that it finds there
            precision=precision,
            max_epochs=training.epochs or -1,
            # Under manual optimisation it would count each optimiser's step, so `Hooks` ends the visit.
            max_steps=(model.automatic_optimization and local.steps) or -1,
            accumulate_grad_batches=local.accumulate,
            gradient_clip_val=local.clip_norm,
            callbacks=[hooks, *deepcopy(local.callbacks or ())],
            limit_val_batches=0,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.visit_training, trainer.first_epoch = training, training.clock.current_epoch
        attach_source(training.visit.data, model, trainer)
        if lightning_of(trainer.datamodule or model) is not lightning:
            trainer.datamodule = None
        try:
            trainer.fit(model, training)
        except lightning.utilities.exceptions.MisconfigurationException as error:
            if "conditioned on metric" not in str(error):
                raise
            raise SetupError(f"{str(error).split(' Available')[0]} {NO_VALIDATION}") from error
        finally:
            # A finished Trainer lingers in reference cycles; empty it of everything large.
            trainer.strategy.optimizers = []
            trainer.strategy.lr_scheduler_configs = []
            trainer.callbacks.clear()
            trainer.fit_loop._data_source.instance = trainer.visit_training = None
            trainer.fit_loop._combined_loader = trainer.fit_loop._data_fetcher = None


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


@cache
def _empty_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="flight-trainer-")


@contextmanager
def quiet() -> Iterator[None]:
    loggers = list(map(logging.getLogger, _LOGGERS))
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
