"""Lightning Trainers that stay on one device, write no file and print nothing."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch

# Advice about loaders, loggers and devices, none of which the user chooses here.
_CHATTER = (
    ".*(does not have many workers|no logger configured|val_dataloader|GPU available but not used"
    "|`srun` command is available|infer the `batch_size`|in eval mode at the start|LeafSpec|You have overridden"
    "|needs to be floating).*"
)
_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


def trainer_options(lightning: Any, device: torch.device, precision: str) -> dict[str, Any]:
    """The arguments of such a Trainer from the package `lightning`."""
    return {
        "accelerator": device.type,
        "devices": [device.index] if device.type == "cuda" else 1,
        "strategy": derived(_StayOnDevice, lightning.strategies.SingleDeviceStrategy)(device),
        # or it would take a Slurm job for its own
        "plugins": [import_module(f"{lightning.__name__}.plugins.environments").LightningEnvironment()],
        "default_root_dir": _empty_folder().name,  # it loads any hpc_ckpt_* that it finds there
        "precision": precision,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


@cache
def derived(own: type, base: type) -> Any:
    """A class of either of Lightning's packages, with the methods of `own`."""
    return type(base.__name__, (own, base), {"__module__": own.__module__})


class _StayOnDevice:
    def teardown(self) -> None:
        """The default moves the module and its optimiser to the CPU."""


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
