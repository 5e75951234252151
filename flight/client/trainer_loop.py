"""A visit under a real Lightning Trainer."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial, wraps
from typing import Any

from flight.client.schedulers import NO_VALIDATION
from flight.client.stand_in import attach_source
from flight.client.trainer_parts import parts_for
from flight.client.training import Training
from flight.core.flavours import lightning_of
from flight.core.trainers import quiet, trainer_options
from flight.errors import SetupError


def train_with_trainer(training: Training, precision: Any) -> None:
    model, local, device = training.model, training.local, training.visit.device
    lightning = lightning_of(model)
    parts = parts_for(lightning)
    hooks = parts.Hooks(training)
    vars(model)["log"] = hooks.log_for_module
    with quiet(), _with_extra_loss(training):
        # A Trainer keeps its counters, so each visit needs a new one.
        trainer = parts.Trainer(
            **trainer_options(lightning, device, precision),
            max_epochs=training.epochs or -1,
            # Under manual optimisation it would count each optimiser's step, so `Hooks` ends the visit.
            max_steps=(model.automatic_optimization and local.steps) or -1,
            accumulate_grad_batches=local.accumulate,
            gradient_clip_val=local.clip_norm,
            callbacks=[hooks, *deepcopy(local.callbacks or ())],
            limit_val_batches=0,
            num_sanity_val_steps=0,
        )
        trainer.visit_training, trainer.first_epoch = training, training.clock.current_epoch
        attach_source(training.visit.data, model, trainer)
        if lightning_of(trainer.datamodule or model) is not lightning:
            trainer.datamodule = None
        try:
            trainer.fit(model, training)
        except (lightning.utilities.exceptions.MisconfigurationException, RuntimeError) as error:
            if "conditioned on metric" not in str(error):
                raise
            raise SetupError(f"{re.split(' Available| Pass in', str(error))[0]} {NO_VALIDATION}") from error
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
