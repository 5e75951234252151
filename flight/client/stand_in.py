"""What `self.trainer` is where no Trainer runs: in the lean loop, and in evaluation."""

from typing import Any, NoReturn

from lightning import LightningModule
from torch.optim import Optimizer

from flight.core.loaders import lend_hooks, source_of
from flight.errors import SetupError


class StandIn:
    """Has the facts that modules commonly ask their Trainer for, and refuses the rest by name."""

    global_rank = local_rank = node_rank = global_step = current_epoch = 0
    world_size = num_devices = num_nodes = 1
    is_global_zero = True
    sanity_checking = validating = predicting = is_last_batch = False
    logger = progress_bar_callback = datamodule = None
    loggers = ()

    def __init__(self, model: LightningModule, training: bool, **facts: int) -> None:
        self.lightning_module = model
        self.training, self.testing, self.evaluating = training, not training, not training
        self.optimizers: list[Optimizer] = []
        vars(self).update(facts)
        vars(model)["_trainer"] = self

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._refuse("should_stop")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse(name)

    def _refuse(self, name: str) -> NoReturn:
        if self.training:
            refuse_lean(self.lightning_module, f"trainer.{name}")
        raise SetupError(
            f"{type(self.lightning_module).__name__} uses trainer.{name} while it is scored, which happens "
            "without a Trainer. Guard that line with `if self.training`."
        )


def attach_source(data: Any, model: Any, trainer: Any) -> None:
    """Let a client's data module and the trainer find each other, as they would in a plain `fit`."""
    lend_hooks(data, model)
    trainer.datamodule = source_of(data)


def refuse_lean(model: LightningModule, need: str) -> NoReturn:
    raise SetupError(
        f"{type(model).__name__} needs {need}, which local.loop=lean lacks. Use local.loop=lightning."
    )
