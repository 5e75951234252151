"""A module's own learning-rate schedulers: which can work in visits, and how they catch up with the run."""

import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from flight.client.clock import epochs_in_visit
from flight.core import LocalTraining
from flight.core.flavours import has_own
from flight.errors import SetupError

Config = Mapping[str, Any]  # "scheduler", "interval" and "frequency", and perhaps "monitor"
NO_VALIDATION = (
    "Visits run no validation. Monitor a value that training_step logs, such as the training loss. "
    "For the learning rate there is also local.schedule."
)


def configs_in(found: Any) -> Iterator[dict[str, Any]]:
    """The schedulers in whatever `configure_optimizers` returned."""
    if isinstance(found, Mapping) and "scheduler" in found:
        yield {"interval": "epoch", "frequency": 1, **found}
    elif isinstance(found, Mapping):
        yield from (
            {"monitor": found.get("monitor"), **each} for each in configs_in(found.get("lr_scheduler"))
        )
    elif isinstance(found, list | tuple):
        yield from (config for part in found for config in configs_in(part))
    elif hasattr(found, "step") and not hasattr(found, "param_groups"):
        yield from configs_in({"scheduler": found})


def watches_metric(config: Config) -> bool:
    return isinstance(config["scheduler"], ReduceLROnPlateau) or bool(config.get("reduce_on_plateau"))


def names_validation(monitor: str) -> bool:
    return bool(re.match(r"val(id|idation)?(?![a-z])", monitor))


def ticks(config: Config, local: LocalTraining, data: Any, visits: int) -> int:
    """How often a scheduler is stepped in so many visits, one after the other."""
    if config["interval"] == "epoch":
        return visits * epochs_in_visit(local, data) // config["frequency"]
    batches = local.batches_in(data)
    due = [
        number % config["frequency"] == 0
        for number in (*range(local.accumulate, batches, local.accumulate), batches)
    ]
    epochs, rest = divmod(local.planned_steps(data), len(due))
    return visits * (epochs * sum(due) + sum(due[:rest]))


def check_scheduler(config: Config, model: Any, local: LocalTraining, data: Any, visits: int) -> None:
    """`visits` is the number that the scheduler must last for."""
    scheduler, monitor = config["scheduler"], str(config.get("monitor"))
    name = f"{type(model).__name__}'s {type(scheduler).__name__}"
    if local.schedule != "constant":
        raise SetupError(
            f"{type(model).__name__} has a learning-rate scheduler of its own, which local.schedule would fight. "
            "Use one of them: a module's scheduler restarts in each visit unless local.count=run is set."
        )
    needs_metric = watches_metric(config) and config.get("strict", True)  # or else Lightning warns
    if needs_metric and names_validation(monitor) and has_own(model, "validation_step"):
        raise SetupError(f"{name} watches {monitor}. {NO_VALIDATION}")
    if watches_metric(config) and local.count == "run" and not local.keep_optimizer:
        raise SetupError(
            f"{name} follows a metric, so local.count=run cannot advance it through rounds that a client missed. "
            "Set local.keep_optimizer=true as well, so that each client keeps its own."
        )
    automatic = model.automatic_optimization and isinstance(scheduler, OneCycleLR)
    if automatic and (needed := ticks(config, local, data, visits)) > scheduler.total_steps:
        raise SetupError(
            f"{name} lasts for {scheduler.total_steps} steps, and would have to take {needed}. Build it with "
            "total_steps=self.trainer.estimated_stepping_batches, and set local.count=run for one long cycle."
        )


def advance(config: Config, model: Any, steps: int) -> None:
    """Step a new scheduler as the earlier rounds would have."""
    model.trainer.current_epoch -= 1  # the last of those steps came before its epoch was counted
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(steps):
            model.lr_scheduler_step(config["scheduler"], None)
    model.trainer.current_epoch += 1


def check_stepped(config: Config, model: Any, expected: int) -> None:
    """A module that steps its scheduler by hand must do so as often as `advance` assumes."""
    taken = getattr(config["scheduler"], "_step_count", expected + 1) - 1
    if taken != expected:
        raise SetupError(
            f"{type(model).__name__} steps its {type(config['scheduler']).__name__} by hand, and not once per "
            f"{config['interval']} as local.count=run assumes. Say how often in configure_optimizers, as in "
            '"lr_scheduler": {"scheduler": scheduler, "interval": "step"}.'
        )
