"""Callbacks that record a run, and the loader of the weights that they save."""

from flight.errors.types import type_exports
from flight.runfolder.weights import load_weights
from flight.tracking.wandb import WandbTracker
from flight.tracking.weights import SaveEncoder

__all__ = ["SaveEncoder", "WandbTracker", "load_weights"]
type_exports(globals())
